"""Note what a run's optimizers bring to its updates, for choosing a cure."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.core.trial import RATE, Kind, TrialResult, TrialSpec
from stabsearch.hook.optimizer import values_of
from stabsearch.instrument.rates import highest_rate
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import weights_of

# Stands for a state that is not finite, which the journal could not hold.
BROKEN_STATE = 1e30


class UpdateNotes:
    def __init__(self, spec: TrialSpec, result: TrialResult) -> None:
        self._spec = spec
        self._result = result
        self._is_first = True
        self._updated: set[Tensor] = set()

    def before_update(self, optimizers: Sequence[Optimizer], step: int) -> None:
        """Note the options and state. Only a fused optimizer's gradients may still be scaled."""
        if self._is_first:
            self._is_first = False
            self._result.optimizer_options = values_of(optimizers)
        if self._spec.is_rescue and self._spec.kind is Kind.BASELINE:
            self._result.last_optimizer_options = values_of(optimizers)
            for optimizer in optimizers:
                self._note_first_updates(optimizer, step)

    def _note_first_updates(self, optimizer: Optimizer, step: int) -> None:
        """Note how each weight's state fits at its first update, which is late if it was frozen."""
        result = self._result
        for weight in weights_of(optimizer):
            if weight.grad is None or weight in self._updated:
                continue
            self._updated.add(weight)
            if optimizer.state.get(weight):
                mismatch = min(_state_mismatch(optimizer, weight, weight.grad), BROKEN_STATE)
                result.state_mismatch = max(result.state_mismatch or 0.0, mismatch)
            else:
                result.fresh_state_step = step

    def rate_of(self, optimizers: Sequence[Optimizer]) -> dict[str, float]:
        """For a rescue's curves: the job's own rate, before any cure."""
        return {RATE: highest_rate(optimizers)} if self._spec.is_rescue else {}


def _state_mismatch(optimizer: Optimizer, weight: Tensor, gradient: Tensor) -> float:
    """How many times too large the weight's next update is. A state that fits gives about 1."""
    state = optimizer.state[weight]
    sizes = {name: float(joint_norm([x])) for name, x in state.items() if isinstance(x, Tensor)}
    if not all(map(math.isfinite, sizes.values())):
        return math.inf
    norm = float(joint_norm([gradient])) / float(getattr(optimizer, "grad_scale", None) or 1.0)
    if not 0 < norm < math.inf:
        return 0.0
    second_moment = state.get("exp_avg_sq", state.get("square_avg"))
    if second_moment is not None:
        usual = float(joint_norm([second_moment.abs().sqrt()]))
        return max(norm, sizes.get("exp_avg", 0.0)) / (usual + 1e-6)
    momentum: float = optimizer.param_groups[0].get("momentum", 0.0)
    return (1 - momentum) * sizes.get("momentum_buffer", 0.0) / norm
