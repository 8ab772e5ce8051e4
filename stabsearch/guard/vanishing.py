"""Notice gradients that have vanished in most of the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stabsearch.instrument.tensors import is_checkable, local_values
from stabsearch.judging.policy import LONG_JOB


class Vanished(NamedTuple):
    """The shares of the weights whose gradient is exactly zero, and nearly so."""

    zero: float
    tiny: float


class FirstGradients:
    """Each weight's gradient is measured against the first that it had."""

    def __init__(self) -> None:
        # Each one's norm, and how many of its values were not zero.
        self._first: dict[str, tuple[float, float]] = {}

    def compare(self, gradients: Mapping[str, Tensor], *, has_risen: bool) -> Vanished | None:
        """Return how many have vanished. Dead units are counted only after a rise of the loss."""
        values = {name: local_values(g) for name, g in gradients.items() if is_checkable(g)}
        values = {name: each for name, each in values.items() if each.numel()}
        if not values:
            return None
        norms = _floats(torch._foreach_norm(list(values.values())))
        counts = [0.0] * len(values)
        if has_risen or not values.keys() <= self._first.keys():
            counts = _floats([each.count_nonzero() for each in values.values()])
        zero = tiny = total = 0
        live_now = live_at_first = 0.0
        for (name, each), norm, count in zip(values.items(), norms, counts, strict=True):
            if 0 < norm < math.inf:
                self._first.setdefault(name, (norm, count))
            if name not in self._first:
                continue
            first_norm, first_count = self._first[name]
            total += each.numel()
            if norm == 0:
                zero += each.numel()
            if norm < LONG_JOB.vanished_ratio * first_norm:
                tiny += each.numel()
            live_now += count
            live_at_first += first_count
        if has_risen and live_now < LONG_JOB.live_share * live_at_first:
            tiny = total  # units have died in every layer
        return Vanished(zero / total, tiny / total) if total else None


def _floats(scalars: Sequence[Tensor]) -> list[float]:
    return torch.stack([each.to(scalars[0].device, torch.float32) for each in scalars]).tolist()
