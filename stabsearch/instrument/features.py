"""Whether each layer's features still differ between the samples of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stabsearch.core.worker_reports import LayerSpread
from stabsearch.instrument.head import sampled_rows, spread_of
from stabsearch.instrument.hooks import hooked

LEAST_SAMPLES = 4
LEAST_WIDTH = 4


class Features:
    """Compares each layer's spread in two passes: one before training, and one after."""

    def __init__(self) -> None:
        self._passes: list[dict[nn.Module, tuple[str, float]]] = []

    @contextmanager
    def watching(self, model: nn.Module, batch_size: int) -> Iterator[None]:
        spreads: dict[nn.Module, tuple[str, float]] = {}
        self._passes.append(spreads)

        def read(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if module._modules or module in spreads or not isinstance(output, torch.Tensor):
                return
            if output.requires_grad and output.dim():
                rows = sampled_rows(output.detach(), batch_size)
                if len(rows) >= LEAST_SAMPLES:
                    label = f"{name} ({type(module).__name__})".lstrip()
                    spreads[module] = label, _spread(rows)

        with hooked(model, lambda *_: None, read):
            yield

    def report(self) -> list[LayerSpread]:
        """Each layer's spread before and after, in the order in which the layers ran."""
        if len(self._passes) < 2:
            return []
        first, last = self._passes[0], self._passes[-1]
        return [
            LayerSpread(layer=name, before=first[module][1], after=spread)
            for module, (name, spread) in last.items()
            if module in first
        ]


def _spread(rows: torch.Tensor) -> float:
    """The rows' spread. Those that differ only in their length are alike, as to a cosine."""
    if rows.shape[1] >= LEAST_WIDTH:
        rows = nn.functional.normalize(rows.float(), dim=1)
    return float(spread_of(rows))
