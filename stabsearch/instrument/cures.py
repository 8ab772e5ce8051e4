"""Apply the cures that act inside a training loop, the same in a trial as in the job.

`diagnosis/cures.py` lists them, and chooses their values.
"""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError
from stabsearch.core.stretches import stretches_in
from stabsearch.instrument.rates import RateSwap, highest_rate, rate_of
from stabsearch.instrument.tensors import LARGE_BUFFER, is_half, local_shard, map_tensors

# A spike is measured against this many of the latest norms, once there are a few.
USUAL_NORMS = 100
FEWEST_NORMS = 5
# After this many skips in a row the gradients are taken as they are, so no job idles for good.
MOST_SKIPS_IN_A_ROW = 100


class Cures:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._stretches = stretches_in(values.get("skip_steps", ""))
        self._warmups = stretches_in(values.get("new_warmup", ""))
        self.skips_spikes = "skip_spikes" in values
        self.may_skip = self.skips_spikes or bool(self._stretches)
        self.needs_model = self.may_skip or "fp32_module" in values
        self._norms = defaultdict[int, deque[float]](lambda: deque(maxlen=USUAL_NORMS))
        self._skips_in_a_row = 0
        self._model: nn.Module | None = None
        self._saved_buffers: dict[str, Tensor] = {}
        self._changes = ExitStack()

    def __bool__(self) -> bool:
        return bool(self._values)

    def attach(self, model: nn.Module) -> None:
        """Give the cures their model, before its first forward pass."""
        self._model = model
        if "fp32_module" in self._values:
            self._changes.enter_context(_in_fp32(model, self._values["fp32_module"]))
        self.end_step(was_skipped=False)

    def close(self) -> None:
        """Put the model back as it was: a frozen module may be shared with the next trial."""
        self._changes.close()
        self._model = None

    def skips(
        self, step: int, optimizer_number: int, loss: float, norm: float, *, has_scaler: bool
    ) -> bool:
        """Whether an update is left out. `norm` is that of its gradients, before any clipping."""
        if has_scaler and math.isfinite(loss) and not math.isfinite(norm):
            return False  # an overflow, for which the scaler skips it and lowers the scale
        if any(step in stretch for stretch in self._stretches):
            return True
        if not self.skips_spikes:
            return False
        norms = self._norms[optimizer_number]
        usual = median(norms) if len(norms) >= FEWEST_NORMS else 0.0
        highest = self._values["skip_spikes"] * usual or math.inf
        if not (math.isfinite(loss) and norm < highest):
            if self._skips_in_a_row < MOST_SKIPS_IN_A_ROW:
                return True
            norms.clear()
        if math.isfinite(norm):
            norms.append(norm)
        return False

    @torch.no_grad()
    def end_step(self, *, was_skipped: bool) -> None:
        """Save the buffers, or restore them if a skipped step's pass may have spoilt them."""
        self._skips_in_a_row = self._skips_in_a_row + 1 if was_skipped else 0
        if not (self.may_skip and self._model is not None):
            return
        buffers = {
            name: buffer
            for name, buffer in self._model.named_buffers()
            if buffer.numel() <= LARGE_BUFFER
        }
        if not was_skipped:
            self._saved_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
            return
        for name, saved in self._saved_buffers.items():
            if name in buffers and buffers[name].shape == saved.shape:
                buffers[name].copy_(saved)

    def update(
        self, run: Callable[[], Any], optimizer: Optimizer, others: Sequence[Optimizer], step: int
    ) -> Any:
        """Run one optimizer's update with the cures. A cap holds the `others` in proportion."""
        factor = self._rate_factor(step, highest_rate([optimizer, *others]))
        swap = RateSwap()
        for group in optimizer.param_groups:
            if factor != 1 and rate_of(group):
                swap.put_in(group, group["lr"] * factor)
        try:
            if step == 1 and "reset_optimizer" in self._values:
                optimizer.state.clear()
            if "weight_decay" in self._values:
                _decay_matrices(optimizer, self._values["weight_decay"])
            before = _weights_with_moments(optimizer) if "clip_update" in self._values else []
            returned = run()
            for group, weight, old in before:
                _clip_update(optimizer, group, weight, old, self._values["clip_update"])
            return returned
        finally:
            swap.put_back()

    def _rate_factor(self, step: int, highest: float) -> float:
        """The factor on every group's rate, given the highest rate of any group."""
        factor = min(1.0, step / self._values.get("reset_optimizer", 1))
        for warmup in self._warmups:
            if step in warmup:
                factor *= (warmup.index(step) + 1) / len(warmup)
        cap = self._values.get("max_lr", math.inf)
        return float(factor * cap / highest if highest > cap else factor)


@contextmanager
def _in_fp32(model: nn.Module, name: str) -> Iterator[None]:
    try:
        module = model.get_submodule(name)
    except AttributeError:
        raise StabsearchError(f"The model has no module {name} to run in fp32.") from None
    forward = module.forward
    own_forward = vars(module).get("forward")

    @functools.wraps(forward)
    def in_fp32(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda x: x.float() if is_half(x) else x, (args, kwargs))
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return forward(*args, **kwargs)

    module.forward = in_fp32
    yield
    del module.forward
    if own_forward:
        module.forward = own_forward


@torch.no_grad()
def _decay_matrices(optimizer: Optimizer, decay: float) -> None:
    for group in optimizer.param_groups:
        trained = [each for each in group["params"] if each.grad is not None]
        matrices = [local_shard(each) for each in trained if each.dim() > 1]
        if matrices:
            torch._foreach_mul_(matrices, 1 - rate_of(group) * decay)


def _weights_with_moments(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor, Tensor]]:
    return [
        (group, weight, weight.detach().clone())
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.grad is not None and "exp_avg_sq" in optimizer.state.get(weight, {})
    ]


@torch.no_grad()
def _clip_update(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, old: Tensor, limit: float
) -> None:
    """Shorten a tensor's update where its gradient has outgrown Adam's second moment.

    This is StableAdamW's rule (Wortsman et al., arXiv 2304.13013).
    """
    assert weight.grad is not None
    state = optimizer.state[weight]
    second_moment = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
    ratios = weight.grad.square() / second_moment.clamp_min(group["eps"] ** 2)
    share = (limit / ratios.mean().sqrt()).clamp_max(1.0).nan_to_num(1.0)
    weight.lerp_(old, (1 - share).to(weight.dtype))
