"""Watch that a model's weights and buffers stay finite, in a trial and in a guarded job."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.instrument.stored_values import PLAIN_TYPES, stored_parts
from stabsearch.instrument.tensors import (
    extremes,
    is_checkable,
    is_finite,
    is_flat_on_cpu,
    joint_norm,
    local_values,
)

_SMALL = 2000


class TensorWatcher:
    """Parameters and buffers, but for those that hold Inf from the start, as masks do."""

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], *, frozen_too: bool
    ) -> None:
        """A frozen weight may be an average that no loss depends on, or be unfrozen later."""
        self._models = models
        self._optimizers = optimizers
        self._frozen_too = frozen_too
        self._masks = {
            name
            for name, weight in named_parameters(models, optimizers).items()
            if frozen_too or weight.requires_grad
            if _holds_infinity(weight)  # a NaN is never meant
        }
        for prefix, model in _prefixed(models):
            buffers = model.named_buffers(prefix, remove_duplicate=False)
            self._masks |= {name for name, each in buffers if not _is_finite(each)}
        self.refresh()

    def refresh(self) -> None:
        """Find the tensors again. It is slow, but a job may unfreeze or replace its layers."""
        named = named_parameters(self._models, self._optimizers)
        named = {name: weight for name, weight in named.items() if name not in self._masks}
        self.weights = {name: weight for name, weight in named.items() if weight.requires_grad}
        self.frozen = {
            name: weight
            for name, weight in named.items()
            if self._frozen_too and not weight.requires_grad
            if any(map(is_checkable, _plain_tensors([weight])))
        }
        self._buffers = {
            label: (module._buffers, name)
            for prefix, model in _prefixed(self._models)
            for path, module in model.named_modules(None, prefix)
            for name, buffer in module._buffers.items()
            if (label := f"{path}.{name}".lstrip(".")) not in self._masks
            and buffer is not None
            and buffer.is_floating_point()
        }
        self._held = [*self.weights.values(), *self.frozen.values()]
        tensors = [*self._held, *self.buffers().values()]
        flat = [t.detach().view(-1) for t in tensors] if all(map(is_flat_on_cpu, tensors)) else []
        arrays = [np.from_dlpack(view) for view in flat]
        self._small = [each for each in arrays if len(each) < _SMALL] or [np.zeros(0, np.float32)]
        self._large = [each for each in arrays if len(each) >= _SMALL]
        self._addresses = [view.data_ptr() for view in flat]

    def buffers(self) -> dict[str, Tensor]:
        """Look the buffers up, since a module may replace one instead of changing it."""
        found = {label: held[name] for label, (held, name) in self._buffers.items() if name in held}
        return {label: buffer for label, buffer in found.items() if buffer is not None}

    def gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.weights.items() if each.grad is not None}

    def checksum(self) -> Tensor | float:
        """One number, left on its device, that is finite only if every watched value is."""
        buffers = [held[name] for held, name in self._buffers.values() if name in held]
        tensors = self._held + [buffer for buffer in buffers if buffer is not None]
        if self._addresses and self._addresses == list(map(Tensor.data_ptr, tensors)):
            # On a CPU, each call into torch would cost more than reading a small tensor does.
            parts = [np.concatenate(self._small), *self._large]
            return sum(map(float, map(np.vdot, parts, parts)))
        return joint_norm(_plain_tensors(tensors))


def first_nonfinite(tensors: Mapping[str, Tensor]) -> str | None:
    """Name a tensor that is not finite. It is slow and exact, where a norm can overflow."""
    return next((name for name, tensor in tensors.items() if not _is_finite(tensor)), None)


def first_with_nan(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that holds a NaN. Before training, an Inf may be a mask."""
    floats = {name: tensor for name, tensor in tensors.items() if is_checkable(tensor)}
    if joint_norm(floats.values()).isfinite():
        return None
    return next((name for name, tensor in floats.items() if extremes(tensor).isnan().any()), None)


def _plain_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    plain = []
    for tensor in tensors:
        if type(tensor) in PLAIN_TYPES:
            plain.append(tensor)
        else:
            plain.extend(stored_parts("", tensor).values())
    return plain


def _is_finite(tensor: Tensor) -> bool:
    return all(map(is_finite, _plain_tensors([tensor])))


def _holds_infinity(tensor: Tensor) -> bool:
    suspects = [part for part in _plain_tensors([tensor]) if not is_finite(part)]
    return any(local_values(part).isinf().any() for part in suspects)


def named_parameters(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
) -> dict[str, Tensor]:
    """The models' weights, and those that only an optimizer knows, such as a temperature."""
    names: dict[Tensor, str] = {}
    for prefix, model in _prefixed(models):
        for name, weight in model.named_parameters(prefix):
            names.setdefault(weight, name)
    others = [weight for each in optimizers for weight in weights_of(each) if weight not in names]
    names |= {weight: f"optimizer parameter {count}" for count, weight in enumerate(others)}
    return {name: weight for weight, name in names.items()}


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _prefixed(models: Sequence[nn.Module]) -> list[tuple[str, nn.Module]]:
    return [(f"model[{n}]" if len(models) > 1 else "", model) for n, model in enumerate(models)]
