"""Make a LightningModule train at the trial's rate, wherever it keeps its own."""

from collections.abc import Mapping
from typing import Any

# Where Lightning's own rate finder looks.
RATE_NAMES = ("lr", "learning_rate")


def was_given(module: Any, lr: float) -> bool:
    """Whether the factory passed the trial's rate. By identity: a fixed rate may equal it."""
    return _holds([vars(module), module.hparams], lr, depth=5)


def _holds(value: Any, lr: float, *, depth: int) -> bool:
    if value is lr or not depth:
        return value is lr
    if isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value[:100])
    else:
        inner = [getattr(value, "keywords", None), *getattr(value, "__dict__", {}).values()]
    return any(_holds(item, lr, depth=depth - 1) for item in inner if item is not None)


def _rate_attribute(module: Any) -> str | None:
    holders = (vars(module), module.hparams)
    return next((n for n in RATE_NAMES if any(isinstance(h.get(n), float) for h in holders)), None)


def set_rate(module: Any, lr: float) -> str | None:
    """Set the module's `lr` or `learning_rate`. Gives the name, if it has one."""
    if name := _rate_attribute(module):
        for holder in (vars(module), module.hparams):
            if isinstance(holder.get(name), float):
                holder[name] = lr
    return name


def own_rate(module: Any, trainer: Any) -> float:
    """The module's rate. One that it derives from its attribute is the rate that it comes to."""
    peaks = peaks_of(trainer)
    if name := _rate_attribute(module):
        rate = float(vars(module).get(name) or module.hparams[name])
        if rate in peaks:
            return rate
    return float(max(peaks))


def peaks_of(trainer: Any) -> list[Any]:
    """The very objects that its optimizers and schedulers were given as rates."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    peaks = [
        each.get("max_lr") or each.get("initial_lr") or each.get("lr") or 0.0 for each in groups
    ]
    for config in trainer.lr_scheduler_configs:
        peaks += getattr(config.scheduler, "max_lrs", [])
    return peaks or [0.0]
