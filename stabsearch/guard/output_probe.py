"""How much a model's output varies over a batch, read by hooks that stay for one step."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from stabsearch.instrument.head import layers_of, sampled_rows, spread_of


class OutputProbe:
    """Every layer is hooked. The model's last is the first that a gradient comes back to."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks: list[Any] = []
        self._spread: Tensor | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        # A model that is copied or pickled takes its hooks along, and must load where stabsearch
        # is not installed. It gets a method of the standard library that does nothing.
        return getattr, (nullcontext(), "__exit__")

    def listen(self) -> None:
        for layer in layers_of(self._model):
            with suppress(RuntimeError):  # scripted modules take no hooks
                self._hooks.append(layer.register_forward_hook(self))

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._hooks or type(output) is not Tensor:
            return
        if output.requires_grad and output.dim() and len(output) >= 4 and output.numel():
            spread = spread_of(sampled_rows(output.detach(), len(output)))
            output.register_hook(lambda _: self._keep(spread))

    def _keep(self, spread: Tensor) -> None:
        if self._hooks and self._spread is None:
            self._spread = spread

    def take(self) -> float | None:
        """The spread, if a step was seen. It removes the hooks."""
        while self._hooks:
            self._hooks.pop().remove()
        spread, self._spread = self._spread, None
        return None if spread is None else float(spread)
