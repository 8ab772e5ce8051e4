"""Let a script's loop run on without training, to see its schedule or to reach its evaluation.

Backward passes and updates are skipped, so the weights stay as they are. A forward pass that led to
the loss once is not run again: the same call, with the same shapes, is given its earlier output.
"""

import sys
import traceback
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stabsearch.instrument.graph import graph_of
from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.passes import intercepted
from stabsearch.instrument.tap import Tap
from stabsearch.instrument.tensors import is_sharded, map_tensors, named_tensors
from stabsearch.instrument.watcher import weights_of

MOST_OUTPUTS = 16


class FastForward:
    def __init__(
        self, tap: Tap, *, skips_evaluation: bool, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        """Begin now, and go on until `close`."""
        self._skips_evaluation = skips_evaluation
        self._on_pass = on_pass
        self._outputs: dict[Hashable, Any] = {}
        # Passes since the last backward pass, which may or may not lead to the next loss.
        self._unplaced: list[tuple[Hashable, Any, int]] = []
        # Of this step: the sizes of the inputs of passes that led to a loss, and of the others.
        self._trained: list[int] = []
        self._idle: list[int] = []
        weights = [weight for each in tap.optimizers for weight in weights_of(each)]
        # Every rank must take part in each pass of a sharded model.
        self._can_skip = not any(is_sharded(w) or hasattr(w, "_fsdp_flattened") for w in weights)
        tap.skips_updates = True
        # A script may still read the gradients.
        tap.stand_in_gradients = [(each, each.grad) for each in weights if each.grad is not None]
        self._stack = ExitStack()
        self._stack.enter_context(uncompiled())
        self._stack.enter_context(intercepted(self._pass))
        self.close = self._stack.close

    def see_loss(self, loss: Tensor) -> None:
        nodes = graph_of([loss]) if self._unplaced else set()
        for key, output, size in self._unplaced:
            is_trained = any(tensor.grad_fn in nodes for _, tensor in named_tensors(output))
            (self._trained if is_trained else self._idle).append(size)
            if is_trained:
                self._keep(key, output, is_trained=True)
        self._unplaced = []

    def end_step(self) -> tuple[int, float]:
        """The step's passes that led to no loss, and what they would cost in steps."""
        idle = self._idle + [size for _, _, size in self._unplaced]
        trained = sum(self._trained)
        self._trained = []
        self._idle = []
        self._unplaced = []
        return len(idle), sum(idle) / 3 / trained if trained else 0.0

    def _pass(self, module: nn.Module, run: Callable[[], Any], inputs: Any) -> Any:
        self._on_pass()
        tensors = [tensor for _, tensor in named_tensors(inputs)]
        size = max(1, sum(tensor.numel() for tensor in tensors[:1]))
        callers = tuple((f.f_code, line) for f, line in traceback.walk_stack(sys._getframe(1)))
        has_gradient = torch.is_grad_enabled()
        key = (module, module.training, has_gradient, callers, *(each.shape for each in tensors))
        if key in self._outputs:
            output, is_trained = self._outputs[key]
            (self._trained if is_trained else self._idle).append(size)
            return map_tensors(Tensor.clone, output)
        output = run()
        if has_gradient:
            # An evaluation that keeps gradients on would fill the memory with its graphs.
            self._idle += [size for _, _, size in self._unplaced[:-MOST_OUTPUTS]]
            self._unplaced = [*self._unplaced[-MOST_OUTPUTS:], (key, output, size)]
        else:
            self._idle.append(size)
            if self._skips_evaluation:
                self._keep(key, output, is_trained=False)
        return output

    def _keep(self, key: Hashable, output: Any, *, is_trained: bool) -> None:
        if self._can_skip and len(self._outputs) < MOST_OUTPUTS:
            self._outputs[key] = map_tensors(_without_graph, output), is_trained


def _without_graph(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    return copy.requires_grad_() if tensor.requires_grad else copy
