"""A break that was reproduced from a checkpoint: what is known of it, and what is suspected."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from statistics import median

from stabsearch.core.settings import OPTIMIZER_PREFIX
from stabsearch.core.trial import Outcome, Trial, TrialResult
from stabsearch.diagnosis.case import is_nonfinite, is_sudden
from stabsearch.diagnosis.cures import CURES, Cure
from stabsearch.diagnosis.symptoms import Symptoms
from stabsearch.judging.dangers import Danger
from stabsearch.judging.relapse import WINDOW, bar_over

# A restored state does not fit the weights if its first update is this many times too large.
MISMATCH = 10.0


class Suspect(Enum):
    """In the order in which they are tested. A lower rate helps with most, so it comes last."""

    DATA = "the data"
    STATE = "the optimizer's state"
    PRECISION = "the precision"
    WARMUP = "the lack of a warmup"
    OPTIONS = "the options that the job changes"
    RATE = "the learning rate"


@dataclass(kw_only=True)
class Break:
    trial: Trial
    symptoms: Symptoms
    # The checkpoint's weights, held still on the same batches.
    control: TrialResult
    # What had grown towards harm before the break.
    growth: Danger | None
    # The highest loss that is healthy. There is none where the data changes for good.
    bar: float | None
    data_changes: bool
    # The run again, with its last step traced.
    replay: TrialResult | None = None

    # `CureTrials` keeps the rest up to date.
    # For each suspect that was changed, whether the job then held.
    contrasts: dict[Suspect, bool] = field(default_factory=dict)
    # A lower rate met the same NaN, only later.
    was_put_off: bool = False
    # The axis of the best cure.
    cured_by: str | None = None

    @property
    def may_be_put_off(self) -> bool:
        """Whether the weights may have got somewhere that any rate reaches in time."""
        if self.was_put_off:
            return True
        if self.symptoms.rate_rose:
            return False
        result = self.trial.result
        return bool(self.growth) or result.crashed or is_sudden(result)

    @property
    def fails_untrained(self) -> bool:
        """Whether the checkpoint's weights fail too, so that no change to training can help."""
        return self.control.failed and bool(self.control.losses) and self.has_odd_data

    @property
    def was_dead(self) -> bool:
        return self.control.outcome is Outcome.COLLAPSED

    @property
    def has_odd_data(self) -> bool:
        return any(each.start <= self.trial.result.steps for each in self.symptoms.odd_steps)

    @property
    def follows_a_late_start(self) -> bool:
        """Whether it broke just after a layer that was frozen began to train, with no state."""
        start = self.trial.result.fresh_state_step or 1
        is_soon_after = 0 <= self.symptoms.step - start < WINDOW
        return start > 1 and is_soon_after and not self.symptoms.rate_rose

    @property
    def has_mismatched_state(self) -> bool:
        return (self.trial.result.state_mismatch or 0.0) > MISMATCH

    def ends_well(self, trial: Trial) -> bool:
        """Whether a run ends no worse than the checkpoint's weights, where it has no bar."""
        if self.bar is not None:
            return True
        return median(trial.result.losses[-WINDOW:]) <= bar_over(self.control.losses[-WINDOW:])

    @cached_property
    def suspects(self) -> dict[Suspect, list[Cure]]:
        """What may be to blame, each with the cures that change it alone."""
        symptoms = self.symptoms
        axes = {
            Suspect.DATA: ["cures.skip_spikes", "cures.skip_steps"],
            Suspect.STATE: ["cures.reset_optimizer"],
            Suspect.PRECISION: ["precision"],
            Suspect.WARMUP: ["cures.new_warmup"],
            Suspect.OPTIONS: [OPTIMIZER_PREFIX + name for name in symptoms.changed_options],
            Suspect.RATE: ["cures.max_lr", "lr"],
        }
        found = {}
        for suspect in filter(self._may_be_guilty, Suspect):
            cures = [each for each in CURES if each.axis in axes[suspect] and each.values(symptoms)]
            if cures:
                found[suspect] = cures
        return found

    def _may_be_guilty(self, suspect: Suspect) -> bool:
        if self.fails_untrained:  # a skipped step is still run, and would still raise
            return suspect is Suspect.DATA and not (self.control.crashed or self.was_dead)
        result = self.trial.result
        is_fp16 = self.trial.cell.precision.startswith("fp16")
        rate_held = not self.symptoms.rate_rose
        signs = {
            Suspect.DATA: self.has_odd_data and not self.data_changes,
            Suspect.STATE: self.has_mismatched_state or (rate_held and self.symptoms.is_early),
            Suspect.PRECISION: rate_held or is_fp16 or is_nonfinite(result),
            Suspect.WARMUP: rate_held and result.fresh_state_step is not None,
            Suspect.OPTIONS: rate_held,
            Suspect.RATE: True,
        }
        return signs[suspect]
