"""A trial: what to run, and what was seen. Both are plain data that the journal stores."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from stabsearch.core.attachment import Declared, Libraries, Survey
from stabsearch.core.experiment import Experiment
from stabsearch.core.settings import Cell, Settings
from stabsearch.core.worker_reports import (
    Audit,
    DryRun,
    OptimizerReport,
    Phase,
    Replay,
    ScanReport,
)

# Set in a process while it trains a trial.
TRIAL_RUNNING = threading.Event()
# What a trial reports in place of a step when it is about to call the factory again.
SETTING_UP = -1
# The curve of the highest learning rate of any group, in a rescue.
RATE = "learning rate"


class Outcome(StrEnum):
    STABLE = "stable"
    NONFINITE = "nonfinite"
    DIVERGED = "diverged"
    COLLAPSED = "collapsed"
    STALLED = "stalled"
    OOM = "oom"
    ERROR = "error"
    TIMEOUT = "timeout"

    @property
    def failed(self) -> bool:
        return self in (Outcome.NONFINITE, Outcome.DIVERGED, Outcome.COLLAPSED)

    @property
    def survived(self) -> bool:
        return self in (Outcome.STABLE, Outcome.STALLED)

    @property
    def is_evidence(self) -> bool:
        return self.failed or self.survived


class Ending:
    """How a run ended. An error counts against its setting only if it came in mid-training."""

    outcome: Outcome
    crashed: bool

    @property
    def failed(self) -> bool:
        return self.outcome.failed or self.crashed

    @property
    def is_evidence(self) -> bool:
        return self.outcome.is_evidence or self.crashed


class Kind(StrEnum):
    """Why a trial was run. The cost is itemised by it."""

    PREFLIGHT = "preflight"
    SEARCH = "search"
    SCOUT = "scout"
    SEEDS = "seeds"
    BASELINE = "baseline"
    LONGER = "longer"
    CONFIRM = "confirm"
    FIX = "fix"
    DIAGNOSIS = "diagnosis"

    @property
    def is_search(self) -> bool:
        """Whether the search's budget pays for it."""
        return self in (Kind.SEARCH, Kind.SCOUT)

    @property
    def is_trial(self) -> bool:
        """Dry runs, replays and seeds' first steps are not trials: only their cost is stored."""
        return self not in (Kind.PREFLIGHT, Kind.SEEDS, Kind.DIAGNOSIS)


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    settings: Settings
    seed: int
    steps: int
    job_steps: int
    kind: Kind = Kind.SEARCH
    # Only replays have one, and they are not stored.
    experiment: Experiment | None = None
    # Below 1 where the warmup was shortened to fit the run.
    warmup_scale: float = 1.0
    # Only in folders of release 0.2: a whole small job, whose `job_steps` is its length.
    miniature: bool = False
    # A run of a rescue: it has the job's own order of data, and is judged by itself.
    is_rescue: bool = False
    # In a rescue, a loss that stays above this has broken.
    loss_bar: float | None = None
    # The held-out batches to evaluate on at its end, and their size. They leave the run as it is.
    validation: tuple[int, int] | None = field(default=None, compare=False)
    # For a script that is attached to: its own settings, and what can be imported ahead of it.
    own: Survey | None = field(default=None, compare=False, repr=False)
    libraries: Libraries | None = field(default=None, compare=False, repr=False)
    # If the workload turns out to be a framework's, its settings are wanted and no training.
    asks_what_is_declared: bool = field(default=False, compare=False, repr=False)

    @property
    def is_shortened(self) -> bool:
        """Whether its schedule is not the job's, so that its failure is no proof against it."""
        return self.warmup_scale < 1

    @property
    def warmup_steps(self) -> int:
        """What the run itself warms up for."""
        real = self.settings.cell.warmup_steps
        return max(min(real, 2), math.ceil(real * self.warmup_scale))  # OneCycleLR raises at 1


@dataclass(kw_only=True)
class TrialResult(Ending):
    """What one run showed, judged by itself. Comparing it with others may refine the outcome."""

    outcome: Outcome = Outcome.STABLE
    steps: int = 0
    phase: Phase | None = None
    # The parameter, buffer or field that was not finite, or the line that raised.
    where: str | None = None
    # The first rank on which it failed, unless it failed on all.
    rank: int | None = None
    # It raised or exited after its first step; and the first line of what it said.
    crashed: bool = False
    message: str = ""
    # What torch warned of, each with its place.
    warnings: list[str] = field(default_factory=list)
    loss_scale_collapsed: bool = False
    # For people to read. No decision rests on it.
    detail: str = ""
    # A value per step under "loss", "grad_norm" and each watched name. A None in the loss is not
    # finite. In the others it was not logged, unless its position is in `nonfinite`.
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    nonfinite: dict[str, list[int]] = field(default_factory=dict)
    # The step of each position, where a script or a study does not log them all.
    logged_steps: list[int] = field(default_factory=list)
    # Sampled [step, value] pairs of slow trends, from runs longer than a trial.
    trends: dict[str, list[list[float]]] = field(default_factory=dict)
    # The layer in which each of those was last the largest.
    trend_layers: dict[str, str] = field(default_factory=dict)
    # How much the loss rises when the model's output is made to ignore its own input.
    input_gain: float | None = None
    # Where the curve is too noisy to tell: the same batches' losses before and after training.
    losses_before: list[float] = field(default_factory=list)
    losses_after: list[float] = field(default_factory=list)
    # The loss of each held-out batch at the end, the same batches in every run of one length.
    held_out_losses: list[float | None] = field(default_factory=list)
    # Root mean square change of the trained weights, and the share that never changed.
    movement: float | None = None
    unmoved_share: float | None = None
    skipped_updates: int = 0
    # The steps that a cure left out. They are in no curve.
    skipped_steps: list[int] = field(default_factory=list)
    # The optimizer's weight decay, betas and the like, at its first update.
    optimizer_options: dict[str, float] = field(default_factory=dict)
    # In a rescue, the same at its last update.
    last_optimizer_options: dict[str, float] = field(default_factory=dict)
    # In a rescue whose optimizer starts with a state: how many times too large its update is.
    state_mismatch: float | None = None
    # And the last step at which a weight had its first update with no state.
    fresh_state_step: int | None = None
    # What passes outside the loop cost, in steps. One without gradients counts a third.
    extra_steps: float = 0.0
    parameters: int | None = None
    seconds: float = 0.0
    step_seconds: float | None = None
    peak_memory_mb: float | None = None
    device: str = ""
    # Of a script: it ended before the trial did; its log has no step numbers; it printed
    # the losses of a GAN.
    ended_early: bool = False
    counted_losses_as_steps: bool = False
    competing_losses: bool = False
    # Its loss is a policy gradient's, whose value says nothing of the model's quality.
    surrogate_loss: bool = False
    # It said that it was stopping early on purpose.
    stopped_early: bool = False
    # The rest is not stored. Its worker died or must be replaced: a CUDA error may spoil its
    # context for good, and ranks may be stuck in a collective.
    worker_lost: bool = False
    # A signal from outside ended it, so it says nothing about the setting.
    killed: bool = False
    startup_seconds: float = 0.0
    # The user's files, each "read", "imported" or "written".
    opened_files: dict[str, str] = field(default_factory=dict)
    dry_run: DryRun | None = None
    optimizers: OptimizerReport = field(default_factory=OptimizerReport)
    replay: Replay | None = None
    scan: ScanReport | None = None
    audit: Audit | None = None
    survey: Survey | None = None
    declared: Declared | None = None
    libraries: Libraries | None = None

    def record(self, name: str, position: int, value: float) -> None:
        curve = self.curves.setdefault(name, [])
        curve += [None] * (position - len(curve))
        curve.append(value if math.isfinite(value) else None)
        if curve[-1] is None and name != "loss":
            self.nonfinite.setdefault(name, []).append(position)

    def leave_out(self, step: int) -> None:
        """A cure skipped the step."""
        if not self.skipped_steps:
            self.logged_steps = list(range(1, len(self.curves.get("loss", ())) + 1))
        self.skipped_steps.append(step)

    def record_step(self, step: int, values: Mapping[str, float]) -> None:
        position = len(self.curves.get("loss", ()))
        if self.skipped_steps:
            self.logged_steps.append(step)
        for name, value in values.items():
            self.record(name, position, value)

    def points(self, name: str) -> list[tuple[int, float | None]]:
        """The steps at which it was logged, with its values. None is not finite."""
        curve = self.curves.get(name, [])
        bad = set(self.nonfinite.get(name, ()))
        steps = self.logged_steps or range(1, len(curve) + 1)
        logged = (n for n, v in enumerate(curve) if v is not None or name == "loss" or n in bad)
        return [(steps[position], curve[position]) for position in logged]

    @property
    def losses(self) -> list[float]:
        return [value for value in self.curves.get("loss", []) if value is not None]

    @property
    def first_loss(self) -> float | None:
        return next(iter(self.curves.get("loss", [])), None)

    @property
    def held_out_loss(self) -> float | None:
        """Of the batches where it is finite, which bad samples make the same ones in every run."""
        finite = [loss for loss in self.held_out_losses if loss is not None]
        return sum(finite) / len(finite) if finite else None

    @property
    def headline(self) -> str:
        return self.message or self.detail.rpartition("\n")[2]


@dataclass(frozen=True, kw_only=True, eq=False)
class Trial:
    number: int
    spec: TrialSpec
    result: TrialResult

    @property
    def lr(self) -> float:
        return self.spec.settings.lr

    @property
    def cell(self) -> Cell:
        return self.spec.settings.cell
