"""Make a LightningModule train at the trial's rate, wherever it keeps its own."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stabsearch.core.errors import StabsearchError

# Where Lightning's own rate finder looks.
RATE_NAMES = ("lr", "learning_rate")


def was_given(module: Any, lr: float) -> bool:
    """Whether the factory passed the trial's rate. By identity: a fixed rate may equal it."""
    return _holds([vars(module), module.hparams], lr, depth=5)


def _holds(value: Any, lr: float, *, depth: int) -> bool:
    if value is lr or not depth:
        return value is lr
    if isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value[:100])
    else:
        inner = [getattr(value, "keywords", None), *getattr(value, "__dict__", {}).values()]
    return any(_holds(item, lr, depth=depth - 1) for item in inner if item is not None)


def set_rate(module: Any, lr: float) -> str | None:
    """Set the module's `lr` or `learning_rate`. Gives the name, if it has one."""
    for name in RATE_NAMES:
        holders = [
            holder
            for holder in (vars(module), module.hparams)
            if isinstance(holder.get(name), float)
        ]
        for holder in holders:
            holder[name] = lr
        if holders:
            return name
    return None


class Rates:
    """Scales hard-coded rates, all alike, so that the highest is the trial's.

    The module and its schedulers always see their own rates, so any scheduler works unchanged.
    The scaled ones are in place for each update, and between steps.
    """

    def __init__(
        self, optimizers: list[Any], schedulers: list[Any], lr: float, given: bool
    ) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        peaks = [
            group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0.0
            for group in self._groups
        ]
        peaks += [peak for scheduler in schedulers for peak in getattr(scheduler, "max_lrs", [])]
        self.hard_coded = not (given or any(peak is lr for peak in peaks))
        if self.hard_coded and not max(peaks) > 0:
            raise StabsearchError(
                "`configure_optimizers` gives no learning rate above 0 to scale. Pass `trial.lr` "
                "to the module, and build the optimizer from it."
            )
        self._factor = lr / float(max(peaks)) if self.hard_coded else 1.0
        self._multiply(self._factor)
        self._expected: list[float] = []

    @contextmanager
    def own(self) -> Iterator[None]:
        with self._times(1 / self._factor):
            self._expected = self._current()
            yield

    @contextmanager
    def scaled(self) -> Iterator[None]:
        with self._times(self._factor):
            yield

    @contextmanager
    def scheduling(self) -> Iterator[None]:
        self.check_untouched()
        yield
        self._expected = self._current()

    def check_untouched(self) -> None:
        if not all(map(math.isclose, self._current(), self._expected)):
            raise StabsearchError(
                "The module sets the learning rate by hand (in `optimizer_step` or another "
                "hook), which would overwrite the trial's lr and warmup. Return a scheduler "
                "from `configure_optimizers` instead, with `trial.warmup_steps` as its warmup."
            )

    def _current(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for group in self._groups]

    @contextmanager
    def _times(self, factor: float) -> Iterator[None]:
        self._multiply(factor)
        try:
            yield
        finally:
            self._multiply(1 / factor)

    def _multiply(self, factor: float) -> None:
        for group in self._groups if factor != 1 else ():
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * factor
