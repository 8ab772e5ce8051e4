"""The axes that a sweep can vary beside the learning rate, and where their values lie."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

ParamValue = bool | int | float | str | None

# The user's numbers have no known unit, so they are spread over this many: about four doublings.
PARAM_SPAN = 4.0


def evenly_scaled(values: Sequence[float]) -> list[float]:
    """By ratio for 1e-4, 1e-3, 0.1 and by difference for 0, 0.1, 0.3: whichever is more even."""
    exact = [Fraction(value) for value in values]  # an int may be too long for a float
    scales: list[Sequence[Fraction | float]] = [exact]
    if min(exact) >= 0:
        offset = 0 if min(exact) else min(filter(None, exact))
        ratios = [(value + offset).as_integer_ratio() for value in exact]
        scales.append([math.log(above) - math.log(below) for above, below in ratios])
    scaled = [
        [PARAM_SPAN * float((x - low) / (high - low)) for x in each]
        for each in scales
        if (low := min(each)) < (high := max(each))
    ]
    return max(scaled, key=lambda each: min(b - a for a, b in pairwise(sorted(each))))


@dataclass(frozen=True, kw_only=True)
class Axis:
    """The defaults are those of one of the user's own params."""

    default: ParamValue = None
    # What is written before a value, as in "warmup 15".
    label: str = ""
    # For numbers: their coordinates, and the octaves by which the limit should rise with each unit.
    coordinates: Callable[[Sequence[float]], list[float]] = evenly_scaled
    slope: float = 0.0
    # For other values: how far one moves the limit, in octaves, and how alike two are otherwise.
    effect_sd: float = 0.7
    correlation: float = 0.5


AXES = {
    "warmup_steps": Axis(
        default=0,
        label="warmup ",
        coordinates=lambda values: [math.log2(2 + steps) for steps in values],
        slope=0.15,
    ),
    "precision": Axis(default="fp32", effect_sd=0.2, correlation=0.85),
    "batch_size": Axis(
        default=32, label="batch ", coordinates=lambda sizes: [*map(math.log2, sizes)], slope=0.2
    ),
}


def _log_horizons(decays: Sequence[float]) -> list[float]:
    """A running average that decays by x remembers about 1 / (1 - x) steps."""
    return [-math.log2(1 - decay) for decay in decays]


_DECAYS = ("optimizer.beta1", "optimizer.beta2", "optimizer.momentum")


def axis_named(name: str) -> Axis:
    if name in _DECAYS:
        return Axis(coordinates=_log_horizons)
    return AXES.get(name, Axis())
