"""Read a loop's length from the script's own variables, such as `args.max_steps` or `epochs`.

A name alone may mislead: an "iteration" can be many updates. So a bound counts only where its unit
was measured, by a variable that counts in it or by the length of an epoch.
"""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_BOUND = re.compile(
    r"(?:(?:max|num|n|total)_?)?(?:train(?:ing)?_?)?(step|iter|update|epoch)(?:ation)?s",
    re.IGNORECASE,
)
# A counter must have moved this far to show how many steps its unit is.
_LEAST_COUNT = 5
# Settings lie at most this deep, as in `self.config.max_iters`, in holders of at most this size.
_DEPTH = 2
_MOST_ENTRIES = 1000
_NOT_HOLDERS = (ModuleType, FunctionType, type, Tensor, nn.Module, Optimizer)
_NOT_THE_SCRIPTS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parents[2]),
    "<",
)


class LoopBound:
    """Make it during one step of the loop, and ask it during a later one."""

    def __init__(self, step: int) -> None:
        self._first_step = step
        self._first = _whole_numbers()

    def steps_left(self, step: int, steps_per_epoch: int | None) -> tuple[int, str] | None:
        """The steps from the script's start to its end, and the variable that says so.

        Of several bounds the largest is taken, since too short a job would be called safe too soon.
        """
        now = _whole_numbers()
        steps = step - self._first_step
        moved = {path: now[path] - first for path, first in self._first.items() if path in now}
        of_steps = [self._first[path] for path in moved if moved[path] == steps]
        resumed_at = max([self._first_step, *of_steps]) - self._first_step
        bounds = []
        for path, value in now.items():
            name = path[-1]
            match = _BOUND.fullmatch(name)
            if not match or moved.get(path) != 0:
                continue
            unit = match[1].lower()
            counters = [c for c in moved if unit in c[-1].lower() and moved[c] >= _LEAST_COUNT]
            if unit == "epoch" and steps_per_epoch:
                bounds.append((value * steps_per_epoch - resumed_at, name))
            elif counters:
                counter = min(counters, key=moved.__getitem__)
                start = self._first[counter] if self._first[counter] > 1 else 0
                bounds.append((round((value - start) * steps / moved[counter]), name))
            elif unit != "epoch" and of_steps:
                bounds.append((value - resumed_at, name))
        return max((bound for bound in bounds if bound[0] >= step), default=None)


def _whole_numbers() -> dict[tuple[str, ...], int]:
    """The integers that the script's running functions can see, by the names leading to each."""
    found: dict[tuple[str, ...], int] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_NOT_THE_SCRIPTS):
            names = {**frame.f_globals, **frame.f_locals}
            found.update(_numbers_in(names, (frame.f_code.co_name,), _DEPTH))
    return found


def _numbers_in(
    holder: Mapping[Any, Any], path: tuple[str, ...], depth: int
) -> Iterator[tuple[tuple[str, ...], int]]:
    for name, value in list(holder.items())[:_MOST_ENTRIES]:
        if type(name) is not str or name.startswith("__"):
            continue
        if type(value) is int:
            yield (*path, name), value
        elif depth and not issubclass(type(value), _NOT_HOLDERS):
            yield from _numbers_in(_entries_of(value), (*path, name), depth - 1)


def _entries_of(value: Any) -> Mapping[Any, Any]:
    """An object's entries, read without running the code of a lazy object or a proxy."""
    if issubclass(type(value), dict):
        return dict.copy(value) if dict.__len__(value) <= _MOST_ENTRIES else {}
    try:
        entries: Mapping[Any, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return entries
