"""A study's parameters as the axes of a map."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from stabsearch.config.plan import RateAxis, safest
from stabsearch.config.schema import inner_values
from stabsearch.core.axes import AXES, ParamValue
from stabsearch.core.settings import PARAM_PREFIX, PRECISIONS, Cell, nested
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.integrations.optuna.reports import as_rate
from stabsearch.stats.groups import differ

Range = FloatDistribution | IntDistribution


@dataclass(frozen=True)
class _Axis:
    # Its name in a `Cell`; and each value on the map, with the study's own value for it.
    name: str
    values: dict[ParamValue, Any]
    # None for a list of choices.
    log: bool | None

    def place(self, value: Any) -> ParamValue:
        if self.log is None:
            return label_of(value)
        scale = math.log if self.log and value > 0 else float
        return min(self.values, key=lambda own: abs(scale(self.values[own]) - scale(value)))


@dataclass(frozen=True)
class Grid:
    """The axes, by the study's names. Other parameters differ within a cell, as seeds do."""

    axes: dict[str, _Axis]

    @classmethod
    def of(
        cls,
        distributions: Mapping[str, Sequence[BaseDistribution]],
        outcomes: Sequence[tuple[Mapping[str, Any], bool]],
    ) -> Self:
        """Choose as many axes as fit, first those on which failure depends.

        Each parameter comes with all its distributions, and each trial with whether it failed.
        """
        found = {name: _axis(name, each) for name, each in distributions.items()}
        is_crowded = math.prod(len(axis.values) for axis in found.values()) > STUDY.max_cells

        def rank(name: str) -> tuple[bool, bool, bool, str]:
            failures = defaultdict[ParamValue, list[float]](list)
            for params, failed in outcomes if is_crowded else ():
                failures[found[name].place(params[name])].append(failed)
            matters = differ(list(failures.values()), STUDY.significance)
            return not matters, name not in AXES, found[name].log is not None, name

        axes = {}
        cells = 1
        for name in sorted(found, key=rank):
            size = len(found[name].values)
            if not is_seed(name) and cells * size <= STUDY.max_cells:
                axes[name] = found[name]
                cells *= size
        return cls(axes)

    @property
    def values(self) -> dict[str, list[Any]]:
        defaults = {name: [axis.default] for name, axis in AXES.items()}
        return defaults | {axis.name: list(axis.values) for axis in self.axes.values()}

    def cell_of(self, params: Mapping[str, Any]) -> Cell:
        """The cell that is nearest to a trial's parameters."""
        defaults = {name: axis.default for name, axis in AXES.items()}
        own = {axis.name: axis.place(params[name]) for name, axis in self.axes.items()}
        return Cell.from_dict(nested(defaults | own))

    def moved_in(self, trials: Iterable[Mapping[str, Any]]) -> list[str]:
        """The parameters with values that lie between the map's."""
        pairs = ((name, params[name]) for params in trials for name in self.axes)
        return sorted({n for n, value in pairs if label_of(value) not in self.axes[n].values})

    def untried_ends(self, trials: Sequence[Mapping[str, Any]]) -> set[tuple[str, ParamValue]]:
        """The ends of ranges that none of these had. Trials near an end all lie on one side."""
        return {
            (axis.name, end)
            for name, axis in self.axes.items()
            if axis.log is not None
            for end in (next(iter(axis.values)), next(reversed(axis.values)))
            if all(params[name] != end for params in trials)
        }

    def params_of(self, cell: Cell) -> dict[str, Any]:
        own = cell.axes()
        return {name: axis.values[own[axis.name]] for name, axis in self.axes.items()}


def first_value(name: str, distribution: BaseDistribution) -> Any:
    """Its value in the cell in which the ladder begins, with no other parameter known."""
    axis = _axis(name, [distribution])
    values = list(axis.values.values())
    if axis.name == "precision":
        return safest(values)
    if axis.name == "batch_size":
        return values[len(values) // 2]
    return values[-1] if axis.name == "warmup_steps" else values[0]


def is_seed(name: str) -> bool:
    return name.lower().rpartition("/")[2].rpartition("_")[2] == "seed"


def label_of(choice: Any) -> ParamValue:
    plain = isinstance(choice, int | str | None) or (
        isinstance(choice, float) and math.isfinite(choice)
    )
    return choice if plain else str(choice)


def rates_of(distributions: Sequence[BaseDistribution]) -> RateAxis:
    ranges = [each for each in distributions if isinstance(each, Range)]
    if ranges and any(not each.step or _count(each) > STUDY.max_cells for each in ranges):
        low, high = _bounds(ranges)
        return RateAxis(low=as_rate(low), high=as_rate(high))
    listed = (value for each in distributions for value in _all_values(each))
    return RateAxis(values=sorted(set(filter(None, map(as_rate, listed)))))


def nearest_step(distribution: Range, value: float) -> float:
    low = distribution.low
    step = distribution.step
    return low + round((value - low) / step) * step if step else value


def _axis(name: str, distributions: Sequence[BaseDistribution]) -> _Axis:
    ranges = [each for each in distributions if isinstance(each, Range)]
    if len(ranges) < len(distributions):
        values = [value for each in distributions for value in _all_values(each)]
        log = None
    else:
        values = _spread(ranges)
        log = all(each.log for each in ranges)
    if name in AXES and all(_suits(name, value) for value in values):
        values = values if name == "precision" else sorted(values)
    else:
        name = PARAM_PREFIX + name
    return _Axis(name, {label_of(value): value for value in values}, log)


def _suits(axis: str, value: Any) -> bool:
    if axis == "precision":
        return value in PRECISIONS
    least = 1 if axis == "batch_size" else 0
    return type(value) is int and value >= least


def _bounds(ranges: Sequence[Range]) -> tuple[float, float]:
    return min(each.low for each in ranges), max(each.high for each in ranges)


def _count(distribution: Range) -> float:
    if not distribution.step:
        return 1 if distribution.single() else math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def _all_values(distribution: BaseDistribution) -> list[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    assert isinstance(distribution, Range)
    low = distribution.low
    step = distribution.step or 0
    return [_axis_value(distribution, low + n * step) for n in range(int(_count(distribution)))]


def _spread(ranges: Sequence[Range]) -> list[Any]:
    """The values at which to read all that the ranges have covered, as for a config's range."""
    if sum(map(_count, ranges)) <= STUDY.listed_values:
        return sorted({value for each in ranges for value in _all_values(each)})
    low, high = _bounds(ranges)
    inner = inner_values(low, high, log=all(each.log for each in ranges))
    rounded = (_axis_value(ranges[-1], float(f"{value:.3g}")) for value in inner)
    return sorted({low, high, *(min(max(value, low), high) for value in rounded)})


def _axis_value(distribution: Range, value: float) -> float:
    """Put it on a step, without the error that would show in a label: 0.3, not 0.1 + 0.2."""
    value = nearest_step(distribution, value)
    has_float_step = isinstance(distribution, FloatDistribution) and distribution.step
    return float(f"{value:.12g}") if has_float_step else value
