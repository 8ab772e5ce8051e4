"""The tensors of a running job, looked over in one fused pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Watched:
    """Trained parameters and buffers, but for those that hold Inf from the start, as masks do."""

    def __init__(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._models, self._optimizers = models, optimizers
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
        self._buffers = [
            (f"{prefix}.{name}".lstrip("."), module._buffers, name)
            for model in self._models
            for prefix, module in model.named_modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.is_floating_point()
        ]

    def state(self) -> dict[str, Tensor]:
        buffers = {
            label: buffer
            for label, held, name in self._buffers
            if label not in self._masks and (buffer := held.get(name)) is not None
        }
        return {**self._parameters, **buffers}

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def _named_parameters(self) -> list[tuple[str, Tensor]]:
        found: dict[int, tuple[str, Tensor]] = {}
        for number, model in enumerate(self._models):
            prefix = f"model[{number}]" if len(self._models) > 1 else ""
            for name, parameter in model.named_parameters(prefix):
                found.setdefault(id(parameter), (name, parameter))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    found.setdefault(id(parameter), (f"parameter {len(found)}", parameter))
        return list(found.values())

    def _named_buffers(self) -> list[tuple[str, Tensor]]:
        return [pair for model in self._models for pair in model.named_buffers()]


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
