"""Groups of cells in which no rate can work, or no trial can run.

They are kept out of the limit model: it assumes smoothness, and they would drag their neighbours.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stabsearch.core.settings import Cell, ParamValue, describe, format_rate
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement

State = Literal["no_rate_works", "oom", "error", "untested"]


@dataclass(frozen=True)
class DeadZone:
    conditions: Mapping[str, ParamValue]
    state: State
    reason: str
    min_batch_size: int = 0
    # Its limit merely lies below the user's range, so its failures still inform the model.
    below_range: bool = False

    def holds(self, cell: Cell) -> bool:
        return (
            cell.batch_size >= self.min_batch_size
            and self.conditions.items() <= cell.axes().items()
        )


def find_dead_zones(
    judgements: Mapping[Trial, Judgement], *, floor: float, lowest_allowed: float, on_cpu: bool
) -> list[DeadZone]:
    """`floor` is the lowest rate worth trying: what fails there fails at any rate."""
    zones = []
    if on_cpu:
        reason = "tf32 is untested: it needs a GPU, and on a CPU it is plain fp32"
        zones.append(DeadZone({"precision": "tf32"}, "untested", reason))
    survivors = {
        t.spec.settings.cell for t, judged in judgements.items() if judged.outcome.survived
    }
    ran = {t.spec.settings.cell for t, judged in judgements.items() if judged.outcome.is_evidence}
    hopeless, broken = [], []
    for trial, judged in judgements.items():
        cell = trial.spec.settings.cell
        if judged.outcome is Outcome.OOM:
            # Memory does not depend on the warmup, and a larger batch needs more of it.
            rest = {k: v for k, v in cell.axes().items() if k not in ("warmup_steps", "batch_size")}
            reason = f"out of memory at batch {cell.batch_size}"
            zone = DeadZone(rest, "oom", reason, cell.batch_size)
            if zone not in zones and not any(map(zone.holds, survivors)):
                zones.append(zone)
                continue
        if not judged.outcome.is_evidence:
            broken.append(trial)
        elif judged.outcome.failed and (
            trial.spec.settings.lr <= max(floor, lowest_allowed) or _before_update(trial)
        ):
            hopeless.append(trial)
    broken = [t for t in broken if not any(zone.holds(t.spec.settings.cell) for zone in zones)]
    for conditions, trial in _generalise(hopeless, survivors):
        how = "before its first update" if _before_update(trial) else "even at lr {}"
        how = how.format(format_rate(trial.spec.settings.lr))
        reason = f"no rate works: {describe(conditions) or 'it'} fails {how}"
        below_range = trial.spec.settings.lr > floor and not _before_update(trial)
        zones.append(DeadZone(conditions, "no_rate_works", reason, below_range=below_range))
    for conditions, trial in _generalise(broken, ran):
        last_line = trial.result.detail.rpartition("\n")[2]
        zones.append(DeadZone(conditions, "error", f"{trial.result.outcome}: {last_line}"))
    return zones


def _before_update(trial: Trial) -> bool:
    return trial.result.steps <= 1 and trial.result.phase not in (None, "update")


def _generalise(bad: Sequence[Trial], good: set[Cell]) -> list[tuple[dict[str, ParamValue], Trial]]:
    """What two or more bad trials have in common, where no good cell has it too."""
    good_axes = [cell.axes().items() for cell in good]
    found = []
    while True:
        sharing: dict[object, list[Trial]] = defaultdict(list)
        for trial in bad:
            cell = trial.spec.settings.cell
            for key in (*cell.axes().items(), cell):
                sharing[key].append(trial)
        for group in sorted(sharing.values(), key=len, reverse=True):
            each = [set(trial.spec.settings.cell.axes().items()) for trial in group]
            common = set.intersection(*each)
            if len(group) > 1 and not any(common <= axes for axes in good_axes):
                axes = group[0].spec.settings.cell.axes()
                found.append(({k: v for k, v in axes.items() if (k, v) in common}, group[-1]))
                bad = [trial for trial in bad if trial not in group]
                break
        else:
            return found
