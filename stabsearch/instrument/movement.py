"""How far a trial's weights moved, from a sample of each."""

from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

from stabsearch.core.trial import TrialResult
from stabsearch.instrument import ranks
from stabsearch.instrument.tensors import local_shard

SAMPLED_PER_TENSOR = 512


class Movement:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # A group whose rate is 0 is frozen on purpose.
        groups = [group for each in optimizers for group in each.param_groups]
        moving = [g for g in groups if g.get("initial_lr", g.get("lr")) != 0]
        self._start = {
            weight: sample_of(weight)
            for g in moving
            for weight in g["params"]
            if not is_lazy(weight)
        }

    def record(self, result: TrialResult) -> None:
        """Note the weights' root mean square change, and the share that has not changed at all.

        The share is of those with a gradient: unused embeddings and dead units have no reason to.
        """
        trained = [weight for weight in self._start if weight.grad is not None]
        # Each rank samples its own shards.
        sums = map(sum, zip(*ranks.gather(self._sums(trained)), strict=True))
        count, squares, unmoved, pushed, pushed_and_unmoved = sums
        if count:
            result.movement = (squares / count) ** 0.5
            result.unmoved_share = pushed_and_unmoved / pushed if pushed else unmoved / count

    def _sums(self, trained: list[torch.Tensor]) -> list[float]:
        if not trained:
            return [0.0] * 5
        change = torch.cat([sample_of(weight) - self._start[weight] for weight in trained]).cpu()
        change = change.abs().nan_to_num(0.0).double()  # a mask's -inf, less itself
        gradients = (
            weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
            for weight in trained
            if weight.grad is not None
        )
        pushed = torch.cat([sample_of(gradient) != 0 for gradient in gradients]).cpu()
        terms = change.square(), change == 0, pushed, change[pushed] == 0
        return [len(change), *(float(each.sum()) for each in terms)]


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local_shard(tensor)
    return tensor.flatten()[:: max(1, tensor.numel() // SAMPLED_PER_TENSOR) | 1].clone()
