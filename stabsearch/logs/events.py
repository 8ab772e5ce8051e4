"""What one record of a log says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# The first three are outcomes. An "overflow" is one skipped update, and a "warning" decides
# nothing. The last two are what the job's own guard says.
SignalKind = Literal["nonfinite", "diverged", "oom", "overflow", "warning", "rewinding", "rewound"]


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
    # The cells of a table's row or a JSON object. None for a line of text.
    record: Mapping[str, Any] | None = None
    # The one metric that a row of a long table holds.
    metric: str = ""
    # What the log calls the run, where it holds several.
    run: str = ""
    # A NaN beside a training loss, which may be a table's filler between evaluations.
    validation_is_nan: bool = False
    # Nothing was called a loss, so terms such as `D_A` or `mse` stand in.
    is_unnamed: bool = False
    # What the record shows of the kind of job.
    has_perplexity: bool = False
    has_reward: bool = False
    # The counter has gone back, with no epoch to explain it.
    restarts: bool = False
    # And a heading or a label says that a new stage begins here.
    opens_stage: bool = False
    # Earlier losses were misread: their comma has turned out to mark thousands.
    is_rescaled: bool = False
    # The position as it was printed: `count` of `total` in `epoch`.
    epoch: float | None = None
    count: int | None = None
    total: int | None = None
    # A second counter, as in "iter 40 step 10".
    other_count: int | None = None
    # They count samples, not steps.
    in_samples: bool = False
    line: int = 0
    text: str = ""

    @property
    def has_position(self) -> bool:
        return self.count is not None or self.epoch is not None

    @property
    def position(self) -> tuple[float, int]:
        """The epoch and the count as they were printed, for putting events in order."""
        return self.epoch or 0, self.count or 0
