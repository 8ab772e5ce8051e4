"""Compute a step's loss again, in a loop whose loss function is out of reach.

The calls that lead to the loss are recorded as they run. They can then be repeated with a layer
ablated, or with other weights, on the same batch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from stabsearch.instrument.head import Change, others_mean
from stabsearch.instrument.randomness import borrowed_randomness

_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that an earlier call gave."""

    number: int


@dataclass(frozen=True)
class _Call:
    # A layer in place of a function marks its output.
    function: Any
    arguments: list[Any]
    structure: Any
    results: list[_Slot | None]
    autocast: tuple[str, torch.dtype] | None = None


class Tape(TorchFunctionMode):
    def __init__(self, layers: Sequence[nn.Module], batch_size: int) -> None:
        """Record what follows from the layers' outputs; with none, from any trained weight."""
        super().__init__()
        self._layers = layers
        self._batch_size = batch_size
        self._slots = WeakIdKeyDictionary()
        self._count = 0
        self._calls: list[_Call] = []
        self._loss: _Slot | None = None
        self._is_on = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                with suppress(RuntimeError):  # scripted modules take no hooks
                    stack.enter_context(layer.register_forward_hook(self._mark))
            with self:
                yield

    def end_at(self, loss: Tensor) -> None:
        if self._is_on:
            self._is_on = False
            self._loss = self._slots.get(loss)

    def loss(self, ablated: nn.Module | None = None, change: Change = others_mean) -> float:
        """Compute the loss again. It is NaN if the calls cannot be repeated, or do not reach it."""
        has_run = ablated is None or any(call.function is ablated for call in self._calls)
        if self._loss is None or not has_run:
            return math.nan
        values: dict[_Slot, Any] = {}
        try:
            with borrowed_randomness(0), torch.no_grad():
                for call in self._calls:
                    results = tree_leaves(self._repeat(call, values, ablated, change))
                    values |= {s: v for s, v in zip(call.results, results, strict=True) if s}
            return float(values[self._loss])
        except Exception:
            return math.nan

    def _repeat(
        self, call: _Call, values: dict[_Slot, Any], ablated: nn.Module | None, change: Change
    ) -> Any:
        arguments = [values[each] if type(each) is _Slot else each for each in call.arguments]
        if isinstance(call.function, nn.Module):
            is_ablated = call.function is ablated
            return change(arguments[0], self._batch_size) if is_ablated else arguments[0].clone()
        in_place = is_in_place(call.function)
        if in_place and type(call.arguments[0]) is not _Slot:
            arguments[0] = arguments[0].clone()
        args, kwargs = tree_unflatten(arguments, call.structure)
        device, dtype = call.autocast or ("cpu", None)
        with torch.autocast(device, dtype, enabled=call.autocast is not None):
            result = call.function(*args, **kwargs)
        return args[0] if in_place else result

    def _mark(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if self._is_on and isinstance(output, Tensor):
            self._is_on = False
            if output.requires_grad and output.dim():
                source = self._slots.get(output) or output.detach().clone()
                self._calls.append(_Call(layer, [source], None, [self._new_slot(output)]))
            self._is_on = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_on or (self._layers and not self._calls):
            return func(*args, **kwargs)
        given, structure = tree_flatten((args, kwargs))
        tensors = [each for each in given if isinstance(each, Tensor)]
        if not any(map(self._is_followed, tensors)):
            return func(*args, **kwargs)
        arguments = [self._slots.get(e, e) if isinstance(e, Tensor) else e for e in given]
        in_place = is_in_place(func)
        if in_place and isinstance(arguments[0], Tensor):
            arguments[0] = arguments[0].detach().clone()
        result = func(*args, **kwargs)
        made = tree_leaves(args[0] if in_place else result)
        slots = [self._new_slot(each) if isinstance(each, Tensor) else None for each in made]
        if any(slots):
            device = tensors[0].device.type
            is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None
            self._calls.append(_Call(func, arguments, structure, slots, autocast))
        return result

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor in self._slots or (not self._layers and tensor.requires_grad)

    def _new_slot(self, tensor: Tensor) -> _Slot:
        self._count += 1
        slot = self._slots[tensor] = _Slot(self._count)
        return slot


def is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE or (name.endswith("_") and not name.startswith("_"))
