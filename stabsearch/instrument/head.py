"""Watch the model's last layer, to see whether its output still depends on the input."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from stabsearch.core.experiment import ABLATED_LAYERS
from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.tensors import extremes, is_finite

SPREAD_ROWS = 256
SPREAD_COLUMNS = 4096
# Of a larger output only a sample is kept: a job frees its logits before the backward pass.
KEPT_WHOLE = 2**16
SAMPLED_OUTPUTS = 512
# The ablation's effect is large where there is one, so it takes few samples.
ABLATED_SAMPLES = 32
ABLATED_BATCHES = 4

# What a layer's output is replaced with, given that output and the batch's size.
Change = Callable[[torch.Tensor, int], torch.Tensor]


class Head:
    """The last module with parameters to run in a forward pass, of those that the loss reads."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        # In the order of the first pass, with whether a gradient came back to each one's output.
        self._ran: dict[torch.nn.Module, bool] = {}
        self._searched = False
        self.batch_size = 0
        self.compiled_layers: set[torch.nn.Module] = set()
        self.output: torch.Tensor | None = None
        self._extremes: torch.Tensor | None = None

    @property
    def module(self) -> torch.nn.Module | None:
        read = (module for module, was_read in reversed(self._ran.items()) if was_read)
        return next(read, next(reversed(self._ran), None))

    @property
    def is_compiled(self) -> bool:
        """Whether the head lies in compiled code, so that recording it takes an eager pass."""
        return bool(self.compiled_layers) and self.module in self.compiled_layers

    @contextmanager
    def recording(self, batch_size: int) -> Iterator[None]:
        """Keep the head's output. The first time, listen to every layer to find the head."""
        self.batch_size = batch_size
        with ExitStack() as stack:
            if not self._searched or self.is_compiled:
                stack.enter_context(uncompiled())
            if not self._searched:
                for module in layers_of(self._model):
                    with suppress(RuntimeError):  # scripted modules take no hooks
                        stack.enter_context(module.register_forward_hook(self._keep))
            elif (head := self.module) is not None:
                stack.enter_context(head.register_forward_hook(self._keep))
            yield
        self._searched = True

    def is_finite(self) -> bool:
        return self.output is None or is_finite(
            self.output if self._extremes is None else self._extremes
        )

    def sample(self) -> list[float]:
        """Some values of the last output."""
        if self.output is None:
            return []
        values = self.output.flatten().float()
        return values[:: len(values) // SAMPLED_OUTPUTS | 1].tolist()

    def spread(self) -> torch.Tensor | None:
        """The last output's deviation across the batch, as a share of its size."""
        if self.output is None or self.batch_size < 4:
            return None
        rows = sampled_rows(self.output, self.batch_size)
        return spread_of(rows) if len(rows) >= 4 else None

    def _keep(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not (isinstance(output, torch.Tensor) and output.requires_grad and output.dim()):
            return
        if torch._C._current_autograd_node() is not None:  # a checkpoint is running it again
            return
        self.output = output.detach()
        self._extremes = None
        if output.numel() > KEPT_WHOLE:
            self._extremes = extremes(self.output)
            self.output = sampled_rows(self.output, self.batch_size).clone()
        if not self._searched:
            ran = self._ran
            ran[module] = ran.pop(module, False)
            output.register_hook(lambda _: ran.update({module: True}))
            callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
            if any(code.co_filename.endswith("_dynamo/eval_frame.py") for code in callers):
                self.compiled_layers.add(module)


def sampled_rows(output: torch.Tensor, batch_size: int) -> torch.Tensor:
    rows = output.movedim(_batch_dim(output, batch_size), 0)
    rows = rows[:: max(1, len(rows) // SPREAD_ROWS)]
    rows = rows.flatten(1) if rows.dim() > 1 else rows.unsqueeze(1)
    return rows[:, :: max(1, rows.shape[1] // SPREAD_COLUMNS)]


def spread_of(rows: torch.Tensor) -> torch.Tensor:
    rows = rows.float()
    return (rows - rows[0]).abs().mean() / rows.abs().mean().clamp_min(1e-30)


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if module._parameters and not module._modules]


def others_mean(output: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Give each sample the mean output of the others: at the head, a constant guess in effect."""
    dim = _batch_dim(output, batch_size)
    wide = output.float()
    others = (wide.sum(dim, keepdim=True) - wide) / (output.shape[dim] - 1)
    return others.to(output.dtype)


def scrambled(output: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Noise that is larger than the output, and still a part of its graph."""
    size = 1 + 2 * float(output.detach().float().abs().mean())
    return 0 * output + size * torch.randn_like(output)


def ablated_count(batch_size: int) -> int:
    """How many batches a trial's ablation takes."""
    return min(ABLATED_BATCHES, math.ceil(ABLATED_SAMPLES / batch_size))


def layers_to_ablate(model: torch.nn.Module, head: torch.nn.Module | None) -> list[torch.nn.Module]:
    """The head, the first layer and some between: the head alone may be just one expert."""
    layers = layers_of(model)
    spaced = layers[:: -math.ceil(len(layers) / ABLATED_LAYERS)] if layers else []
    return list(dict.fromkeys([*(each for each in layers if each is head), *layers[:1], *spaced]))


def _batch_dim(output: torch.Tensor, batch_size: int) -> int:
    time_first = output.dim() > 2 and len(output) != batch_size == output.shape[1]
    return 1 if time_first else 0
