"""Watch the weights and buffers: whether they stay finite, and how far they move."""

import torch
from torch.nn.parameter import is_lazy

from stabsearch.core.trial import Phase
from stabsearch.training.assembly import Assembly
from stabsearch.training.tensors import is_finite, joint_norm

SAMPLED_PER_TENSOR = 512


class WeightWatch:
    def __init__(self, assembly: Assembly) -> None:
        self._device = assembly.precision.device
        self._all = {name: w for name, w in assembly.parameters.items() if not is_lazy(w)}
        trained = {name: weight for name, weight in self._all.items() if weight.requires_grad}
        # Infinities that are there from the start are masks, put there on purpose.
        self._trained = {
            name: weight for name, weight in trained.items() if not weight.detach().isinf().any()
        }
        self._buffers = [
            (f"{prefix}.{name}".lstrip("."), module, name)
            for prefix, module in assembly.workload.model.named_modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            and not is_lazy(buffer)
            and buffer.is_floating_point()
            and is_finite(buffer)
        ]
        self._model = assembly.workload.model
        # A group whose rate is 0 is frozen on purpose.
        groups = [group for each in assembly.optimizers for group in each.param_groups]
        moving = [g for g in groups if g.get("initial_lr", g.get("lr")) != 0]
        self._start = {
            weight: _sample(weight) for g in moving for weight in g["params"] if not is_lazy(weight)
        }

    def nan_at_start(self) -> str | None:
        buffers = {name: b for name, b in self._model.named_buffers() if not is_lazy(b)}
        tensors = {
            name: t.detach() for name, t in (self._all | buffers).items() if t.is_floating_point()
        }
        if joint_norm(list(tensors.values()), self._device).isfinite():
            return None
        return next((name for name, tensor in tensors.items() if tensor.isnan().any()), None)

    @torch.no_grad()
    def norm(self) -> torch.Tensor:
        """One number that is finite if all the watched values are."""
        buffers = list(self.current_buffers().values())
        return joint_norm([*self._trained.values(), *buffers], self._device)

    def first_bad(self) -> tuple[Phase, str, torch.Tensor] | None:
        """The exact check, for when the norm is not finite: it can overflow by itself."""
        groups: list[tuple[Phase, dict[str, torch.Tensor]]] = [
            ("update", self._trained),
            ("buffer", self.current_buffers()),
        ]
        for phase, tensors in groups:
            for name, tensor in tensors.items():
                if not is_finite(tensor.detach()):
                    return phase, name, tensor
        return None

    def movement(self) -> tuple[float, float] | None:
        """The weights' root mean square change, and the share that has not changed at all.

        The share is of those with a gradient: unused embeddings and dead units have no reason to.
        """
        trained = [weight for weight in self._start if weight.grad is not None]
        if not trained:
            return None
        change = torch.cat([_sample(weight) - self._start[weight] for weight in trained]).abs()
        change = change.nan_to_num(0.0).double()  # a mask's -inf, less itself
        pushed = torch.cat(
            [_sample(weight.grad.to_dense()) != 0 for weight in trained if weight.grad is not None]
        )
        unmoved = change[pushed] == 0 if pushed.any() else change == 0
        return float(change.square().mean().sqrt()), float(unmoved.double().mean())

    def current_buffers(self) -> dict[str, torch.Tensor]:
        # Looked up each time, since a module may replace a buffer instead of changing it.
        found = {path: module._buffers.get(name) for path, module, name in self._buffers}
        return {path: buffer for path, buffer in found.items() if buffer is not None}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:: max(1, tensor.numel() // SAMPLED_PER_TENSOR) | 1].clone()
