"""Turn positions in the data that a trial draws from into indices of the user's own data set."""

import bisect
from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def users_indices(data: Any, positions: Iterable[int]) -> list[int]:
    """Each sample's index before any split. Several data sets count on from one to the next."""
    starts: dict[int, int] = {}
    total = 0
    for source in _sources(data):
        if id(source) not in starts:
            starts[id(source)] = total
            total += len(source) if hasattr(source, "__len__") else 0
    found = (located(data, position) for position in positions)
    return [starts[id(source)] + index for source, index in found]


def located(data: Any, position: int) -> tuple[Any, int]:
    """The unsplit data set that holds a sample, and its index there."""
    if isinstance(data, Subset):
        return located(data.dataset, int(data.indices[position]))
    parts = _parts(data)
    if not parts:
        return data, position
    if isinstance(data, ConcatDataset):
        number = bisect.bisect_right(data.cumulative_sizes, position)
        return located(parts[number], position - [0, *data.cumulative_sizes][number])
    return located(parts[0], position)


def _sources(data: Any) -> list[Any]:
    return [source for part in _parts(data) for source in _sources(part)] or [data]


def _parts(data: Any) -> list[Any]:
    """The data sets that it draws from, if a split lies between it and them."""
    if isinstance(data, Subset):
        return [data.dataset]
    if isinstance(data, ConcatDataset):
        return list(data.datasets) if any(map(_parts, data.datasets)) else []
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return []
    # A wrapper that gives a split its own transform.
    held = getattr(data, "__dict__", {}).values()
    splits = [each for each in held if isinstance(each, Subset) and len(each) == len(data)]
    return splits if len(splits) == 1 else []
