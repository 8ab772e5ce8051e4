"""How much a model's output varies over a batch, read by hooks that stay for one step."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stabsearch.instrument.head import layers_of, sampled_rows, spread_of


class Output(NamedTuple):
    # The deviation across the batch, as a share of the output's size.
    spread: float
    # The standard deviation itself. None unless it is of the layer that the first look found.
    variation: float | None


class OutputProbe:
    """Every layer is hooked. The model's last is the first that a gradient comes back to."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks: list[Any] = []
        self._head: nn.Module | None = None
        self._seen: tuple[nn.Module, Tensor] | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        # A model that is copied or pickled takes its hooks along, and must load where stabsearch
        # is not installed. It gets a method of the standard library that does nothing.
        return getattr, (nullcontext(), "__exit__")

    def listen(self, *, only_head: bool = False) -> None:
        layers = [self._head] if only_head and self._head is not None else layers_of(self._model)
        for layer in layers:
            with suppress(RuntimeError):  # scripted modules take no hooks
                self._hooks.append(layer.register_forward_hook(self))

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._hooks or type(output) is not Tensor:
            return
        if output.requires_grad and output.dim() and len(output) >= 4 and output.numel():
            rows = sampled_rows(output.detach(), len(output)).float()
            values = [spread_of(rows)]
            if self._head is None or layer is self._head:
                values.append((rows - rows.mean(0)).square().mean().sqrt())
            measured = torch.stack(values)
            output.register_hook(lambda _: self._keep(layer, measured))

    def _keep(self, layer: nn.Module, measured: Tensor) -> None:
        if self._hooks and self._seen is None:
            self._seen = layer, measured

    def take(self) -> Output | None:
        """Return the last layer's output, if a step was seen, and remove the hooks."""
        while self._hooks:
            self._hooks.pop().remove()
        seen = self._seen
        self._seen = None
        if seen is None:
            return None
        layer, measured = seen
        if self._head is None:
            self._head = layer
        spread, *variation = measured.tolist()
        return Output(spread, variation[0] if variation else None)
