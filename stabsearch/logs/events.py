"""What one record of a log says."""

from dataclasses import dataclass
from typing import Literal

# An "overflow" is one skipped update, and a "warning" decides nothing. The rest are outcomes.
SignalKind = Literal["nonfinite", "diverged", "oom", "overflow", "warning"]


@dataclass(frozen=True)
class Signal:
    """A trainer's own message."""

    kind: SignalKind
    message: str


@dataclass(kw_only=True, slots=True)
class Event:
    # The log's own count, carried on across epochs. A rank that lags may repeat an earlier one.
    step: int | None = None
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    loss_scale: float | None = None
    signal: Signal | None = None
    validation_loss: float | None = None
    # The log's name for `loss`. Several joined by "+" were added up, for want of a total.
    loss_name: str = "loss"
    # Hugging Face's Trainer prints a NaN loss as 0.
    hides_nan: bool = False
    # A table's loss cell is empty, which is how pandas and strict JSON writers save a NaN.
    blank: bool = False
    # The position as it was printed: `count` of `total` in `epoch`.
    epoch: float | None = None
    count: int | None = None
    total: int | None = None
    # They count samples, not steps.
    in_samples: bool = False
    line: int = 0
    text: str = ""
