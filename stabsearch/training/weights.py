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
        self._start = self._sample()

    def nan_at_start(self) -> str | None:
        if joint_norm([w.detach() for w in self._all.values()], self._device).isfinite():
            return None
        return next((name for name, w in self._all.items() if w.detach().isnan().any()), None)

    @torch.no_grad()
    def norm(self) -> torch.Tensor:
        """One number that is finite if all the watched values are."""
        buffers = list(self._current_buffers().values())
        return joint_norm([*self._trained.values(), *buffers], self._device)

    def first_bad(self) -> tuple[Phase, str] | None:
        """The exact check, for when the norm is not finite: it can overflow by itself."""
        groups: list[tuple[Phase, dict[str, torch.Tensor]]] = [
            ("update", self._trained),
            ("buffer", self._current_buffers()),
        ]
        for phase, tensors in groups:
            for name, tensor in tensors.items():
                if not is_finite(tensor.detach()):
                    return phase, name
        return None

    def movement(self) -> tuple[float, float] | None:
        """The root mean square change of the weights, and the share that has not changed."""
        changes = [
            now - start
            for now, start, weight in zip(
                self._sample(), self._start, self._trained.values(), strict=True
            )
            if now.shape == start.shape and weight.grad is not None
        ]
        if not changes:
            return None
        change = torch.cat(changes).abs().double()
        return float(change.square().mean().sqrt()), float((change == 0).double().mean())

    def _current_buffers(self) -> dict[str, torch.Tensor]:
        # Looked up each time, since a module may replace a buffer instead of changing it.
        found = {path: module._buffers.get(name) for path, module, name in self._buffers}
        return {path: buffer for path, buffer in found.items() if buffer is not None}

    def _sample(self) -> list[torch.Tensor]:
        return [
            weight.detach().flatten()[:: max(1, weight.numel() // SAMPLED_PER_TENSOR) | 1].clone()
            for weight in self._trained.values()
        ]
