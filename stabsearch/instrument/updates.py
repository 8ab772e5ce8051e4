"""Note what a run's optimizers bring to its updates, for choosing a cure."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.core.trial import RATE, TrialResult, TrialSpec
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

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        """The gradients must carry no loss scale but a fused optimizer's."""
        if self._is_first:
            self._is_first = False
            self._result.optimizer_options = values_of(optimizers)
            if self._spec.is_rescue and any(optimizer.state for optimizer in optimizers):
                self._result.state_mismatch = max(map(_state_mismatch, optimizers))

    def rate_of(self, optimizers: Sequence[Optimizer]) -> dict[str, float]:
        """For a rescue's curves: the job's own rate, before any cure."""
        return {RATE: highest_rate(optimizers)} if self._spec.is_rescue else {}


def _state_mismatch(optimizer: Optimizer) -> float:
    """How many times too large the worst tensor's next update is. A state that fits gives 1."""
    scale = float(getattr(optimizer, "grad_scale", None) or 1.0)
    ratios = [0.0]
    for weight in weights_of(optimizer):
        state = optimizer.state.get(weight, {})
        moments = [value for value in state.values() if isinstance(value, Tensor)]
        if not math.isfinite(joint_norm(moments)):
            return BROKEN_STATE
        gradient = 0.0 if weight.grad is None else float(joint_norm([weight.grad])) / scale
        if not 0 < gradient < math.inf:
            continue
        if "exp_avg_sq" in state and "exp_avg" in state:
            usual = float(joint_norm([state["exp_avg_sq"].abs().sqrt()]))
            largest = max(gradient, float(joint_norm([state["exp_avg"]])))
            ratios.append(largest / (usual + 1e-6))
        elif state.get("momentum_buffer") is not None:
            momentum = optimizer.param_groups[0].get("momentum", 0.0)
            ratios.append((1 - momentum) * float(joint_norm([state["momentum_buffer"]])) / gradient)
    return min(max(ratios), BROKEN_STATE)
