"""Attention logits and fp16 activations that grow with the size, extrapolated to the target."""

from collections.abc import Iterator
from statistics import median
from typing import Literal

import numpy as np

from stabsearch.core.settings import Cell
from stabsearch.core.summary import Growth
from stabsearch.core.trial import Outcome
from stabsearch.judging.dangers import FP16_MAX
from stabsearch.judging.policy import JUDGING
from stabsearch.mapping.evidence import Evidence

Quantity = Literal["activation", "attention_logit"]
# Runs are short and the line is rough, so a warning comes well before the danger itself.
WARNING_LEVELS: dict[Quantity, float] = {
    "activation": FP16_MAX / 4,
    "attention_logit": JUDGING.attention_danger / 10,
}
LEAST_POWER = 0.2


def dangerous_growth(evidence: Evidence, cell: Cell) -> Iterator[Growth]:
    for quantity, level in WARNING_LEVELS.items():
        matters = quantity != "activation" or cell.precision.startswith("fp16")
        if matters and (found := _growth(evidence, cell, quantity)) and found.at_target > level:
            yield found


def _growth(evidence: Evidence, cell: Cell, quantity: Quantity) -> Growth | None:
    """From runs that learnt well, over the steps that every size ran."""
    plan = evidence.space.plan
    assert plan.scale
    good = [
        trial
        for trial, judged in evidence.judgements.items()
        if judged.outcome is Outcome.STABLE and not judged.outdone_by
        if trial.result.trends.get(quantity)
    ]
    runs = {
        plan.scale.size_of(small): own
        for small in plan.small_cells(cell)
        if (own := [trial.result for trial in good if trial.cell == small])
    }
    if len(runs) < 2:
        return None
    steps = min(max(run.steps for run in own) for own in runs.values())

    def peak(samples: list[list[float]]) -> float:
        return max(value for step, value in samples if step <= max(steps, samples[0][0]))

    seen = [median(peak(run.trends[quantity]) for run in own) for own in runs.values()]
    if min(seen) <= 0:
        return None
    # What grows fastest leads only at the larger sizes, so the last two may be steeper than all.
    sizes = np.log(list(runs))
    values = np.log(seen)
    power = max(np.polyfit(sizes[first:], values[first:], 1)[0] for first in (0, -2))
    if power < LEAST_POWER:
        return None
    return Growth(
        quantity=quantity,
        layer=runs[max(runs)][-1].trend_layers.get(quantity, ""),
        seen=[float(f"{value:.3g}") for value in seen],
        at_target=float(f"{seen[-1] * (plan.scale.target / max(runs)) ** power:.2g}"),
    )
