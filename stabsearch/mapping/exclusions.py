"""Groups of cells in which no learning rate can work, or no trial can run.

They are kept out of the limit model: it assumes smoothness, and they would drag their neighbours.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stabsearch.core.axes import ParamValue
from stabsearch.core.settings import Cell, describe, format_rate
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement

# An axis, and one of its values.
Level = tuple[str, ParamValue]


@dataclass(frozen=True)
class Exclusion:
    """The cells that have all these levels: with none, every cell."""

    levels: tuple[Level, ...]
    state: Literal["no_rate_works", "oom", "error", "untested"]
    # For the report. No decision reads it.
    reason: str
    min_batch_size: int = 0
    # Its limit merely lies below the user's range, so its failures still inform the model.
    below_range: bool = False

    def holds(self, cell: Cell) -> bool:
        own = cell.axes().items()
        return cell.batch_size >= self.min_batch_size and all(each in own for each in self.levels)


TF32_ON_A_CPU = Exclusion(
    (("precision", "tf32"),),
    "untested",
    "tf32 is untested: it needs a GPU, and on a CPU it is plain fp32",
)


def excluded_by(diagnoses: Sequence[Diagnosis]) -> Iterator[Exclusion]:
    for each in diagnoses:
        if each.rules_out is not None:
            reason = f"no learning rate works: {each.cause.replace('_', ' ')}"
            yield Exclusion(tuple(each.rules_out.items()), "no_rate_works", reason)


def find_exclusions(
    judgements: Mapping[Trial, Judgement], *, floor: float, lowest_allowed: float
) -> list[Exclusion]:
    """`floor` is the lowest learning rate worth trying: what fails there fails at any."""
    survivors = {t.cell for t, judged in judgements.items() if judged.outcome.survived}
    ran = {t.cell for t, judged in judgements.items() if judged.is_evidence}
    found = []
    failing = []
    broken = []
    for trial, judged in judgements.items():
        if judged.outcome is Outcome.OOM:
            # Memory does not depend on the warmup, and a larger batch needs more of it.
            size = trial.cell.batch_size
            levels = trial.cell.axes().items()
            rest = tuple(each for each in levels if each[0] not in ("warmup_steps", "batch_size"))
            too_large = Exclusion(rest, "oom", f"out of memory at batch {size}", size)
            if too_large not in found and not any(map(too_large.holds, survivors)):
                found.append(too_large)
                continue
        if not judged.is_evidence:
            broken.append(trial)
        elif judged.failed and (trial.lr <= max(floor, lowest_allowed) or _at_once(trial)):
            failing.append(trial)
    broken = [trial for trial in broken if not any(each.holds(trial.cell) for each in found)]
    allowed = (t for t in judgements if t.lr >= lowest_allowed)
    working = {t.cell for t in allowed if judgements[t].outcome.survived}
    for shared, trial in _generalise(failing, working):
        at_once = _at_once(trial)
        how = "before its first update" if at_once else f"even at lr {format_rate(trial.lr)}"
        reason = f"no learning rate works: {describe(dict(shared)) or 'it'} fails {how}"
        below_range = trial.lr > floor and not at_once
        found.append(Exclusion(shared, "no_rate_works", reason, below_range=below_range))
    for shared, trial in _generalise(broken, ran):
        found.append(Exclusion(shared, "error", f"{trial.result.outcome}: {trial.result.headline}"))
    return found


def _at_once(trial: Trial) -> bool:
    return trial.result.steps <= 1 and trial.result.phase not in (None, "update")


def _generalise(bad: Sequence[Trial], good: set[Cell]) -> Iterator[tuple[tuple[Level, ...], Trial]]:
    """What two or more bad trials have in common, where no good cell has it too."""
    good_levels = [cell.axes().items() for cell in good]
    sharing: dict[object, list[Trial]] = defaultdict(list)
    for trial in bad:
        for key in (*trial.cell.axes().items(), trial.cell):
            sharing[key].append(trial)
    for group in sorted(sharing.values(), key=len, reverse=True):
        common = set.intersection(*(set(trial.cell.axes().items()) for trial in group))
        if len(group) > 1 and not any(common <= levels for levels in good_levels):
            yield tuple(each for each in group[0].cell.axes().items() if each in common), group[-1]
            yield from _generalise([trial for trial in bad if trial not in group], good)
            return
