"""Walk the tensors of a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of the containers, with `function` applied to each tensor in them."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            mapped_field = map_tensors(function, getattr(value, field.name))
            object.__setattr__(changed, field.name, mapped_field)
        return changed
    if hasattr(value, "apply") and hasattr(value, "to") and not isinstance(value, torch.nn.Module):
        return copy.copy(value).apply(function)  # a graph batch
    return value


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


def count_samples(batch: Any) -> int | None:
    return next((len(tensor) for _, tensor in named_tensors(batch) if tensor.dim()), None)


def is_finite(tensor: torch.Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return bool(values.isfinite().all())


def joint_norm(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The 2-norm of all the values, taken in fp32: in fp16 it would overflow for finite ones."""
    if not tensors:
        return torch.zeros((), device=device)
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    dense = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in dense]
    large = [tensor.view(-1) for tensor in dense if _suits_blas(tensor)]
    rest = [tensor for tensor in dense if not _suits_blas(tensor)]
    norms = [flat.dot(flat).sqrt() for flat in large]
    norms += torch._foreach_norm(rest, 2, dtype=torch.float32) if rest else []
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack([n.to(device) for n in norms]))
    return norm


def _suits_blas(tensor: torch.Tensor) -> bool:
    """On a CPU a dot product is several times quicker than torch's norm."""
    plain = tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
    return plain and tensor.numel() > 50_000
