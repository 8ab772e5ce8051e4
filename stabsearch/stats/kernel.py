"""The prior over cells' limits, in octaves of the rate: how alike two cells are expected to be."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stabsearch.core.axes import Axis, axis_named
from stabsearch.core.settings import Cell

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

INTERACTION_SD = 0.5
OWN_SD = 0.15
# Along a numeric axis: a slope, a smooth curve of this length scale, and each value's own offset.
SLOPE_SD, CURVE_SD, LENGTH_SCALE, LEVEL_SD = 0.17, 0.25, 2.5, 0.07


@dataclass(frozen=True)
class Effect:
    """What one axis does to the limit."""

    level_of_cell: Indices
    # By level: the expected effect, the covariance of effects, and the likeness in interactions.
    trend: Floats
    effects: Floats
    likeness: Floats


class CellPrior:
    def __init__(self, cells: Sequence[Cell]) -> None:
        rows = [{**cell.axes(), "start": cell.warmup_start} for cell in cells]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name, "<default>") for row in rows] for name in names}
        self.axes = [
            _effect(axis_named(name), values)
            for name, values in columns.items()
            if len(set(values)) > 1
        ]
        self.trend: Floats = np.zeros(len(cells))
        for axis in self.axes:
            self.trend += axis.trend[axis.level_of_cell]

    def covariance(self, left: Indices, right: Indices) -> Floats:
        """Each axis has an effect of its own, all interact smoothly, and each cell strays a bit."""
        effects = OWN_SD**2 * (left[:, None] == right[None, :])
        likeness = np.full(effects.shape, INTERACTION_SD**2 if self.axes else 0.0)
        for axis in self.axes:
            mine, theirs = axis.level_of_cell[left], axis.level_of_cell[right]
            effects += axis.effects[mine][:, theirs]
            likeness *= axis.likeness[mine][:, theirs]
        total: Floats = effects + likeness
        return total

    def variance(self, cells: Indices) -> Floats:
        total = np.full(len(cells), OWN_SD**2 + (INTERACTION_SD**2 if self.axes else 0.0))
        for axis in self.axes:
            total += axis.effects.diagonal()[axis.level_of_cell[cells]]
        return total

    def groups(self, tried: Indices) -> list[tuple[tuple[tuple[int, int], ...], list[int]]]:
        """The sets of cells that could break the pattern together, as (axis, level) conditions.

        Each comes with its members' positions in `tried`.
        """
        count = len(self.axes)
        subsets = [
            *itertools.combinations(range(count), 1),
            *itertools.combinations(range(count), 2),
        ]
        subsets += [tuple(range(count))] if count > 2 else []
        levels = [axis.level_of_cell[tried].tolist() for axis in self.axes]
        members = defaultdict(list)
        for subset in subsets:
            for position, row in enumerate(zip(*(levels[axis] for axis in subset), strict=True)):
                members[tuple(zip(subset, row, strict=True))].append(position)
        return list(members.items())

    def members(self, conditions: tuple[tuple[int, int], ...]) -> Floats:
        inside = np.ones(len(self.trend))
        for axis, level in conditions:
            inside *= self.axes[axis].level_of_cell == level
        return inside


def _effect(axis: Axis, values: list[Any]) -> Effect:
    levels = list(dict.fromkeys(values))
    index = {level: position for position, level in enumerate(levels)}
    level_of_cell = np.array([index[value] for value in values])
    same = np.eye(len(levels))
    likeness = axis.correlation + (1 - axis.correlation) * same
    trend = np.zeros(len(levels))
    effects = axis.effect_sd**2 * same
    # Other values, such as the default of a param that a baseline leaves out, stay categories.
    numbers = [level for level in levels if type(level) in (int, float)]
    if len(numbers) > 1:
        rows = [index[number] for number in numbers]
        block = np.ix_(rows, rows)
        position = np.array(axis.coordinates(numbers))
        position -= position.mean()
        trend[rows] = axis.slope * position
        likeness = same.copy()
        likeness[block] = np.exp(-0.5 * (np.subtract.outer(position, position) / LENGTH_SCALE) ** 2)
        effects[block] = (
            SLOPE_SD**2 * np.outer(position, position)
            + CURVE_SD**2 * likeness[block]
            + LEVEL_SD**2 * same[block]
        )
    return Effect(level_of_cell, trend, effects, likeness)
