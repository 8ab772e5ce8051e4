"""The tensors of a running job, looked over in one fused pass."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_SMALL = 10_000
_NOTHING = torch.zeros(0)


class Watched:
    """Trained parameters and buffers, but for those that hold Inf from the start, as masks do."""

    def __init__(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._models = [(f"model[{n}]" * (len(models) > 1), each) for n, each in enumerate(models)]
        self._optimizers = optimizers
        self._masks = {
            name
            for name, tensor in (*self._named_parameters(), *self._named_buffers())
            if _holds_values(tensor) and _is_mask(tensor)
        }
        self.refresh()

    def refresh(self) -> None:
        """Walking the modules is slow, but layers may be unfrozen or replaced as a job goes."""
        self._parameters = {
            name: parameter
            for name, parameter in self._named_parameters()
            if parameter.requires_grad and name not in self._masks
        }
        # A module rebinds its buffers when it moves, so they are looked up each time.
        self._buffers = {
            label: (module._buffers, name)
            for prefix, module in self._named_modules()
            for name, buffer in module._buffers.items()
            if (label := f"{prefix}.{name}".lstrip(".")) not in self._masks
            and buffer is not None
            and buffer.is_floating_point()
        }
        self._addresses: list[int] | None = None
        self._views: tuple[list[Tensor], list[Tensor]] | None = None

    def first_spoiled(self) -> str | None:
        """The name of a parameter or buffer that is not finite."""
        tensors = [*self._parameters.values()]
        buffers = [held.get(name) for held, name in self._buffers.values()]
        tensors += [_NOTHING if buffer is None else buffer for buffer in buffers]
        if not tensors or math.isfinite(self._total(tensors)):
            return None
        return first_bad(dict(zip([*self._parameters, *self._buffers], tensors, strict=True)))

    def _total(self, tensors: list[Tensor]) -> float:
        """A number that is not finite if any value is not."""
        if self._addresses is None:
            self._addresses, self._views = [], _flat_views(tensors)
            if self._views:
                self._addresses = [tensor.data_ptr() for tensor in tensors]
        if self._views and self._addresses != [tensor.data_ptr() for tensor in tensors]:
            self._views = None  # the model has moved
        if not self._views:
            return float(norm(tensors))
        small, large = self._views
        return sum([view.sum().item() for view in [torch.cat(small), *large]])

    @property
    def is_empty(self) -> bool:
        return not self._parameters

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def _named_parameters(self) -> list[tuple[str, Tensor]]:
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, model in self._models:
            for name, parameter in model.named_parameters(prefix):
                found.setdefault(id(parameter), (name, parameter))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    found.setdefault(id(parameter), (f"parameter {len(found)}", parameter))
        return list(found.values())

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        return [
            pair for prefix, model in self._models for pair in model.named_modules(None, prefix)
        ]

    def _named_buffers(self) -> list[tuple[str, Tensor]]:
        return [pair for prefix, model in self._models for pair in model.named_buffers(prefix)]


def _flat_views(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
    """On a CPU, torch's fused norm is a slow loop: one sum of the small tensors is quicker."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return None
        if not (tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()):
            return None
    views = [tensor.detach().view(-1) for tensor in tensors]
    small = [view for view in views if len(view) < _SMALL]
    return small or [_NOTHING], [view for view in views if len(view) >= _SMALL]


def _holds_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _is_mask(tensor: Tensor) -> bool:
    values = _plain(tensor)
    if isinstance(tensor, nn.Parameter):
        return bool(values.isinf().any())  # a NaN weight is never on purpose
    return not values.isfinite().all()


def _plain(tensor: Tensor) -> Tensor:
    """This rank's dense, real values."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@torch.no_grad()
def norm(tensors: Iterable[Tensor]) -> Tensor:
    """The joint 2-norm, left on its device. It is not finite if any value is not."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if _holds_values(tensor):
            plain = _plain(tensor)
            groups.setdefault((plain.device, plain.dtype), []).append(plain)
    norms: list[Tensor] = []
    for (_, dtype), group in groups.items():
        wide = torch.float32 if dtype.itemsize < 4 else None  # fp16 would overflow
        part = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(group, 2, dtype=wide)))
        norms.append(part.to(norms[0]) if norms else part)
    if len(norms) > 1:
        norms = [torch.linalg.vector_norm(torch.stack(norms))]
    return norms[0] if norms else torch.zeros(())


def first_bad(tensors: dict[str, Tensor]) -> str | None:
    """Slow and exact: a norm can overflow though every value is finite."""
    for name, tensor in tensors.items():
        if _holds_values(tensor) and not _plain(tensor.detach()).isfinite().all():
            return name
    return None
