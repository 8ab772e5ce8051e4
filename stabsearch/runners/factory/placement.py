"""Put a model's weights and its batches on the trial's device, in the trial's precision."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument.tensors import (
    LARGE_BUFFER,
    holds_values,
    is_half,
    is_packed,
    is_sharded,
    map_tensors,
)
from stabsearch.runners.factory.fallbacks import Fallbacks
from stabsearch.runners.factory.precision import Precision


def placement_for(
    model: nn.Module, precision: Precision, fallbacks: Fallbacks, *, casts: bool = True
) -> "Placement":
    """Choose how to place a model, and tell the `fallbacks` whether it has a base to widen."""
    fallbacks.has_frozen_half = casts and _has_frozen_half(model, precision)
    keeps_half = fallbacks.has_frozen_half and not fallbacks.widen_frozen
    return Placement(precision, keeps_half, casts)


def _has_frozen_half(model: nn.Module, precision: Precision) -> bool:
    """Whether it is a half-precision or quantized base under weights that train in fp32.

    A model that is half throughout, in an fp32 trial, is simply asked to be fp32.
    """
    weights = [weight for weight in model.parameters() if not is_lazy(weight)]
    narrow = any(w.element_size() < 4 and not w.requires_grad for w in weights)
    trains_half = any(is_half(weight) and weight.requires_grad for weight in weights)
    return narrow and precision.weights is torch.float32 and bool(precision.half or not trains_half)


@dataclass(frozen=True)
class Placement:
    precision: Precision
    # Frozen half-precision weights stay as they are, and so do half-precision inputs.
    keeps_half: bool
    # A framework in its own precision has every tensor left in its own type.
    casts: bool

    def batch(self, batch: Any) -> Any:
        """A copy of the batch on the device, which the user's code may change as it likes."""
        device = self.precision.device

        def place(tensor: Tensor) -> Tensor:
            dtype = self._type(tensor, trained=False)
            # A copy to the host that does not block could be read before it has arrived.
            return tensor.to(device, dtype, non_blocking=device.type != "cpu", copy=True)

        def place_other(value: Any) -> Any:
            if not (device.type != "cpu" and callable(getattr(value, "to", None))):
                return value
            own = copy.copy(value)
            moved = own.to(device)
            return own if moved is None else moved

        return map_tensors(place, batch, place_other)

    @contextmanager
    def model(self, model: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Move and cast the model. Buffers and frozen weights are put back for the next trial."""
        weights = [each for each in parameters if not is_lazy(each)]
        device = self.precision.device
        self._refuse_changing_ddp(model)
        self._refuse_other_mesh(weights)
        frozen = [_Original(w, self) for w in weights if not w.requires_grad and _is_plain(w)]
        buffers: list[_Buffer] = []
        try:
            for weight in weights:
                if _is_plain(weight) or (weight.requires_grad and not is_sharded(weight)):
                    weight.data = weight.data.to(device, self.type_of(weight))
            for module in model.modules():
                self._place_buffers(module, buffers)
            if not (sharded := list(filter(is_sharded, weights))):
                # For lazy and quantized layers, and recurrent ones, which flatten their weights.
                model.to(device)
            elif any(weight.dtype is not self.type_of(weight) for weight in sharded):
                model.to(self.precision.weights)  # only this tells `fully_shard` of the change
            for module in model.modules():
                if any(map(is_lazy, module.parameters(recurse=False))):
                    module.to(self.precision.weights)
            yield
        finally:
            for buffer in buffers:
                buffer.restore()
            for original in frozen:
                original.restore()

    def type_of(self, weight: Tensor) -> torch.dtype:
        return self._type(weight, trained=weight.requires_grad)

    def _type(self, tensor: Tensor, *, trained: bool) -> torch.dtype:
        is_kept = self.keeps_half and not trained and is_half(tensor)
        castable = self.casts and tensor.is_floating_point() and tensor.element_size() > 1
        return self.precision.weights if castable and not is_kept else tensor.dtype

    def _place_buffers(self, module: nn.Module, originals: list["_Buffer"]) -> None:
        trained = any(weight.requires_grad for weight in module.parameters(recurse=False))
        for name, buffer in module._buffers.items():
            originals.append(_Buffer(module, name))
            if buffer is not None and not is_lazy(buffer):
                dtype = self._type(buffer, trained=trained)
                device = self.precision.device
                may_change = not is_packed(buffer)
                module._buffers[name] = buffer.to(device, dtype, copy=may_change)

    def _refuse_other_mesh(self, weights: list[Any]) -> None:
        device = self.precision.device.type
        if other := {w.device_mesh.device_type for w in weights if is_sharded(w)} - {device}:
            raise StabsearchError(
                f"The model is sharded on {min(other)}, and the trial is on {device}. Give "
                "`fully_shard` the mesh `init_device_mesh(trial.device.type, (trial.world_size,))`."
            )

    def _refuse_changing_ddp(self, model: nn.Module) -> None:
        wrapped = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
        for weight in (weight for each in wrapped for weight in each.parameters()):
            device = self.precision.device
            dtype = self.type_of(weight)
            if weight.dtype is not dtype or weight.device.type != device.type:
                raise StabsearchError(
                    f"A model that is already in DDP cannot be moved to {device.type} in {dtype}. "
                    "Return the plain model, or move and cast it before you wrap it."
                )


class _Original:
    """A frozen weight's values. If the trial needs a cast of them, they wait off the device."""

    def __init__(self, weight: Tensor, placement: Placement) -> None:
        self._weight = weight
        self._device = weight.device
        is_cast = placement.type_of(weight) is not weight.dtype
        self._values = weight.data.cpu() if is_cast else weight.data

    def restore(self) -> None:
        self._weight.data = self._values.to(self._device)


class _Buffer:
    """A module's buffer, while the trial uses a copy. A large one waits off the device."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module = module
        self._name = name
        self._values = buffer = module._buffers[name]
        self._device = None
        if buffer is None or not holds_values(buffer) or is_packed(buffer):
            return
        if buffer.numel() > LARGE_BUFFER:
            self._device = buffer.device
            self._values = buffer.cpu()

    def restore(self) -> None:
        values = self._values
        if values is not None and self._device is not None:
            values = values.to(self._device)
        self._module._buffers[self._name] = values


def _is_plain(weight: Tensor) -> bool:
    """Whether it is torch's own class. Libraries for quantizing and sharding use others."""
    return type(weight) in (nn.Parameter, Tensor)
