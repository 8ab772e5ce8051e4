"""How far a trial's weights moved, from a sample of each."""

from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

SAMPLED_PER_TENSOR = 512


class Movement:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # A group whose rate is 0 is frozen on purpose.
        groups = [group for each in optimizers for group in each.param_groups]
        moving = [g for g in groups if g.get("initial_lr", g.get("lr")) != 0]
        self._start = {
            weight: _sample(weight) for g in moving for weight in g["params"] if not is_lazy(weight)
        }

    def measure(self) -> tuple[float, float] | None:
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


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:: max(1, tensor.numel() // SAMPLED_PER_TENSOR) | 1].clone()
