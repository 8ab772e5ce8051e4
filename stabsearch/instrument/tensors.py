"""Walk and measure tensors, whatever holds them."""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors
from torch.nn.utils.rnn import PackedSequence

LARGE_BUFFER = 2**16
SMALL_TENSOR = 2**14


def map_tensors(
    function: Callable[[torch.Tensor], Any],
    value: Any,
    otherwise: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """A copy of the containers, with `function` applied to each tensor in them."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, otherwise) for item in value]
        if isinstance(value, PackedSequence):
            items[1] = value.batch_sizes  # which must stay on the host
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, otherwise)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            mapped_field = map_tensors(function, getattr(value, field.name), otherwise)
            object.__setattr__(changed, field.name, mapped_field)
        return changed
    if hasattr(value, "apply") and hasattr(value, "to") and not isinstance(value, torch.nn.Module):
        return copy.copy(value).apply(function)  # a graph batch
    return otherwise(value)


def named_tensors(value: Any, name: str = "batch") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, with the expression that reaches it, such as `batch['labels']`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        yield name, torch.tensor(value)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), f"{name}.{field.name}")


def holds_values(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def is_packed(buffer: torch.Tensor) -> bool:
    """Whether a buffer holds quantized weights, which are large and never change."""
    is_narrow = buffer.element_size() == 1 or buffer.dtype is torch.int32
    return is_quantized(buffer) or (is_narrow and buffer.numel() > LARGE_BUFFER)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, in place and outside autograd."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach() if shard.requires_grad else shard


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's dense, real values."""
    tensor = local_shard(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def extremes(tensor: torch.Tensor) -> torch.Tensor:
    """The least and the greatest value, NaN if there is one. It makes no copy of the tensor."""
    values = local_values(tensor)
    return torch.stack([values.amin(), values.amax()]) if values.numel() else values.new_zeros(2)


def is_finite(tensor: torch.Tensor) -> bool:
    return not is_checkable(tensor) or all(map(math.isfinite, extremes(tensor).tolist()))


def has_nan_or_overflow(tensor: torch.Tensor) -> bool:
    """Whether it holds a NaN or +inf. A -inf is usually a mask."""
    return is_checkable(tensor) and not extremes(tensor)[1].item() < math.inf


def is_checkable(tensor: torch.Tensor) -> bool:
    """Whether it can be searched for a NaN. Quantized values have none, or no kernel for it."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    is_frozen_code = not tensor.requires_grad and is_quantized(tensor)
    return is_float and holds_values(tensor) and tensor.element_size() > 1 and not is_frozen_code


def is_quantized(tensor: torch.Tensor) -> bool:
    """Whether it is a library's own class, as torchao's weights are. One has no storage, and may
    offer no more than a matrix multiplication."""
    kind = type(getattr(tensor, "_local_tensor", tensor))
    has_own_kernels = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_own_kernels and not kind.__module__.startswith(("torch.distributed", "torch.nested"))


@torch.no_grad()
def joint_norm(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The 2-norm of all the values, left on its device. It is not finite if any value is not."""
    squares = 0.0
    groups = defaultdict(list)
    for tensor in _with_small_ones_joined(list(tensors)):
        if is_flat_on_cpu(tensor):  # a dot product is quicker there
            flat = tensor if tensor.dim() == 1 else tensor.view(-1)
            squares += flat.dot(flat).item()
        elif is_checkable(tensor) and (tensor := local_values(tensor)).numel():
            groups[tensor.device, tensor.dtype].append(tensor)
    if not groups:
        return torch.scalar_tensor(math.sqrt(squares))
    norms: list[torch.Tensor] = []
    for (_, dtype), group in groups.items():
        wide = torch.float32 if dtype.itemsize < 4 else None  # fp16 would overflow
        norms += torch._foreach_norm(group, 2, dtype=wide)
    parts = [norm.to(norms[0]) for norm in norms]
    parts += [norms[0].new_tensor(math.sqrt(squares))] if squares else []
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(parts))
    return total


def _with_small_ones_joined(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Join the small tensors on a CPU, where a call into torch costs more than copying one."""
    if len(tensors) < 3 or not tensors[0].is_cpu or set(map(type, tensors)) != {torch.Tensor}:
        return tensors
    small: list[torch.Tensor] = []
    large: list[torch.Tensor] = []
    for tensor in tensors:
        (small if tensor.numel() < SMALL_TENSOR else large).append(tensor)
    try:
        return [_flatten_dense_tensors(small), *large]
    except (RuntimeError, ValueError):  # none is small, or one is sparse or on another device
        return tensors


def is_flat_on_cpu(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
