"""The judge of a running job's steps, behind `Guard` and the frameworks' callbacks."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome
from stabsearch.guard import ranks, state
from stabsearch.judging.job_monitor import JobMonitor
from stabsearch.judging.run_monitor import Alarm
from stabsearch.store.expectation import read_expectation
from stabsearch.training.tensors import joint_norm
from stabsearch.training.watcher import TensorWatcher, first_nonfinite, weights_of

TRIAL_FILE = "STABSEARCH_TRIAL_FILE"
_REFRESH_EVERY = 100

Number = Tensor | float
T = TypeVar("T")


class TrainingBroke(RuntimeError):
    """`step` is where the guard fired. A finite divergence began earlier, at `first_bad_step`."""

    def __init__(self, reason: str, step: int, outcome: str, first_bad_step: int) -> None:
        super().__init__(reason, step, outcome, first_bad_step)  # so that it pickles
        self.reason, self.step = reason, step
        self.outcome, self.first_bad_step = outcome, first_bad_step

    def __str__(self) -> str:
        began = f" It began at step {self.first_bad_step}." * (self.first_bad_step < self.step)
        return f"Training broke at step {self.step}: {self.reason}.{began}"


class StepJudge:
    def __init__(
        self,
        *,
        on_nan: bool,
        on_inf: bool,
        on_gradients: bool,
        on_parameters: bool,
        on_divergence: bool,
        sweep: str | Path | None,
    ) -> None:
        self._on_nan, self._on_inf, self._on_divergence = on_nan, on_inf, on_divergence
        self._on_gradients, self._on_parameters = on_gradients, on_parameters
        self._trial_file = os.environ.get(TRIAL_FILE)
        # A trial has other settings than those that the thresholds came from.
        self._expected = read_expectation(sweep) if sweep and not self._trial_file else None
        self._hooks: list[Any] = []
        self.start_at(0)

    def start_at(self, steps: int) -> None:
        """Forget all that was seen, for a job that has already taken `steps`."""
        self._monitor, self._steps = JobMonitor(self._expected), steps

    def state_dict(self) -> dict[str, Any]:
        return state.saved(self._steps, self._monitor)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._steps, self._monitor = state.restored(saved, self._expected)

    def watch(self, model: Any, optimizer: Any, scaler: Any) -> None:
        self._optimizers = _several(optimizer, Optimizer, "optimizer")
        models = _several(model, nn.Module, "model")
        self._watcher = TensorWatcher(models, self._optimizers, may_unfreeze=True)
        self._scaler = scaler
        self._scale = self._loss_scale()
        self._updated = False
        self._update_norms: list[Tensor] = []
        self._lr: float | None = None
        self.unhook()
        # Wrappers, such as accelerate's, hold the real optimizer.
        inner = [getattr(each, "optimizer", each) for each in self._optimizers]
        self._hooks = [each.register_step_post_hook(self._after_update) for each in inner]

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def allow_rise(self) -> None:
        """For a loss with no duty to stay down, such as a GAN's."""
        self._monitor.may_rise = True

    def see(
        self, losses: Number | Mapping[str, Number] | None, given_norm: Number | None = None
    ) -> TrainingBroke | None:
        loss = self._total(losses)
        self._steps += 1
        if self._steps == 1 or self._steps % _REFRESH_EVERY == 0:
            self._watcher.refresh()
        grad_norm = self._grad_norm(given_norm)
        scale, last_scale = self._loss_scale(), self._scale
        self._scale = scale
        overflowed = not math.isfinite(grad_norm or 0) or (scale or 0) < (last_scale or 0)
        fault = self._fault(loss, grad_norm, scaled=scale is not None)
        self._updated = False

        held = next(iter(self._watcher.weights.values()), losses)
        device = held.device if isinstance(held, Tensor) else None
        mean_loss, faults, overflows, mean_scale = ranks.mean(
            [loss or 0.0, fault is not None, overflowed, 1.0 if scale is None else scale], device
        )
        alarm: Alarm | None
        if faults:
            own_loss = fault if not math.isfinite(loss or 0) else None
            reason = ranks.first_reason(own_loss, device) or ranks.first_reason(fault, device)
            alarm = Alarm(Outcome.NONFINITE, reason or "")
        else:
            alarm = self._divergence(None if loss is None else mean_loss, overflows, mean_scale)
        if self._trial_file and ranks.is_first():
            self._report(self._trial_file, None if loss is None else mean_loss, grad_norm, alarm)
        if alarm is None:
            return None
        ranks.wait_for_all(device)
        began = alarm.step or self._steps
        return TrainingBroke(alarm.detail, self._steps, alarm.outcome.value, began)

    def _after_update(self, optimizer: Optimizer, *arguments: object) -> None:
        # Under a scaler, a fused optimizer is stepped even when it must skip the update.
        self._updated = getattr(optimizer, "found_inf", None) is None
        if self._trial_file:
            self._lr = max(float(group["lr"]) for group in optimizer.param_groups)
        if self._trial_file or (self._on_gradients and not self._on_parameters):
            # By the time of `step`, the gradients may have been cleared.
            held = (weight.grad for weight in weights_of(optimizer))
            self._update_norms.append(joint_norm(grad for grad in held if grad is not None))

    def _loss_scale(self) -> float | None:
        enabled = self._scaler is not None and self._scaler.is_enabled()
        return float(self._scaler.get_scale()) if enabled else None

    def _total(self, losses: Number | Mapping[str, Number] | None) -> float | None:
        if isinstance(losses, Tensor) or not isinstance(losses, Mapping):
            return None if losses is None else _number(losses)
        if "loss" in losses:
            return _number(losses["loss"])
        self.allow_rise()
        return sum(_number(each) for each in losses.values())

    def _grad_norm(self, given: Number | None) -> float | None:
        norms, self._update_norms = self._update_norms, []
        if given is not None:
            return _number(given)
        if norms:
            return math.hypot(*map(float, norms))
        # A bad gradient that was applied shows in the weights, which saves a second pass.
        gradients = self._watcher.gradients() if self._on_gradients and not self._updated else {}
        return float(joint_norm(gradients.values())) if gradients else None

    def _fault(self, loss: float | None, grad_norm: float | None, *, scaled: bool) -> str | None:
        """What is not finite on this rank, if it is of a kind that stops the job."""
        if self._on_nan and math.isnan(loss or 0):
            return "the loss is NaN"
        if self._on_inf and math.isinf(loss or 0):
            return "the loss is infinite"
        # A scaler absorbs bad gradients, and a loss that is let through explains them.
        blames_gradients = self._on_gradients and not scaled and math.isfinite(loss or 0)
        suspect = blames_gradients and not math.isfinite(grad_norm or 0)
        spoiled = self._first_spoiled() if self._on_parameters or suspect else None
        # A bad gradient whose update was skipped has done no harm.
        applied = self._updated or not self._watcher.weights
        if blames_gradients and (spoiled or (suspect and applied)):
            gradients = self._watcher.gradients()
            if name := first_nonfinite(gradients):
                return f"the gradient of {name} is not finite"
            if suspect and (not gradients or math.isnan(grad_norm or 0)):
                return "the gradients are not finite"
        return f"{spoiled} is not finite" if spoiled and self._on_parameters else None

    def _first_spoiled(self) -> str | None:
        if math.isfinite(self._watcher.checksum()):
            return None
        return first_nonfinite(self._watcher.weights | self._watcher.buffers())

    def _divergence(self, loss: float | None, overflows: float, scale: float) -> Alarm | None:
        stuck = self._monitor.see_update(self._steps, overflowed=overflows > 0)
        alarm = self._monitor.see_loss_scale(scale) or stuck
        if alarm and self._on_gradients:
            return alarm
        if loss is None or not math.isfinite(loss) or not self._on_divergence:
            return None
        return self._monitor.see_step(self._steps, loss)

    def _report(
        self, path: str, loss: float | None, grad_norm: float | None, alarm: Alarm | None
    ) -> None:
        values = {"loss": loss, "grad_norm": grad_norm, "lr": self._lr, "loss_scale": self._scale}
        record: dict[str, Any] = {"step": self._steps}
        record |= {name: value for name, value in values.items() if value is not None}
        if alarm:
            record |= {"broke": alarm.detail, "outcome": alarm.outcome.value}
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def _number(value: Number) -> float:
    try:
        if isinstance(value, Tensor):
            return float(value.item() if value.numel() == 1 else value.detach().float().mean())
        return float(value)
    except (TypeError, ValueError):
        raise StabsearchError(
            f"Guard.step takes a number, a tensor or a dict of them, not a {type(value).__name__}."
        ) from None


def _several(given: Any, kind: type[T], name: str) -> list[T]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise StabsearchError(
                f"Guard's {name} must be a torch {kind.__name__} or a list of them, not a "
                f"{type(item).__name__}. Write ss.Guard(model, optimizer)."
            )
    return items
