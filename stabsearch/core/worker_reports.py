"""What a worker reports of work that is not a trial: a dry run, a replay, a scan, an audit."""

from dataclasses import dataclass, field
from typing import Any, Literal

Phase = Literal["init", "input", "forward", "loss", "backward", "update", "buffer"]
InputUse = Literal["clear", "slight", "none"]


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """A few steps in the preflight. Two dry runs with the same digest did the same."""

    environment: dict[str, str]
    optimizer: str
    own_scheduler: bool
    launch: dict[str, Any] | None
    batch_size: int | None
    # Where that count takes the batches to follow `trial.batch_size`: the count if they do not.
    batch_size_if_fixed: int | None = None
    shared_weights: list[str]
    # Every rank's first ready batch was the same.
    ranks_share_batches: bool = False
    # What became of frozen half-precision weights, beside trained ones in fp32.
    kept_frozen_half: bool = False
    widened_frozen_half: bool = False
    unread_params: list[str]
    # The samples of an epoch, where that is known.
    data_size: int | None
    pretrained: bool = False
    normalised: bool = False
    shrinkage: float = 0.0
    has_validation: bool
    validation_error: str | None
    # The samples in a batch of a held-out loader; 1 for samples that are batched to order.
    held_out_unit: int
    # Digests: of a batch's shapes (None if it has no tensor), the schedule, and all that was seen.
    shapes: str | None
    rates: str
    behaviour: str


@dataclass(frozen=True, kw_only=True)
class OptimizerReport:
    """The optimizers' classes, the options that they have, and those that the workload rewrites."""

    classes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    rewritten: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Origin:
    """Where a NaN or an Inf first appeared. It is empty where none was traced."""

    phase: Phase | None = None
    # A field of the batch, a parameter or a buffer, where no operation made the value.
    name: str | None = None
    operation: str | None = None
    module: str | None = None
    source: str | None = None
    dtype: str | None = None
    largest_input: float | None = None
    # An infinity put there on purpose; and a NaN made from nothing but those.
    is_mask: bool = False
    from_mask: bool = False
    # What CTC, a cross-entropy and a softmax tell of the sample that broke them.
    input_length: int | None = None
    target_length: int | None = None
    no_supervised_token: bool | None = None
    row: int | None = None


@dataclass(frozen=True, kw_only=True)
class BadBatch:
    """A batch that fails, and the part of it that is to blame."""

    size: int = 0
    rows: list[int] = field(default_factory=list)
    # No part of it is sound, so `rows` are all of them.
    whole: bool = False
    # The whole batch's positions in `data`. Ready batches have none.
    indices: tuple[int, ...] = ()
    # Of `rows`, as indices into the user's data set before any split.
    samples: list[int] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    archive: bytes | None = None

    @property
    def few_rows(self) -> bool:
        return 0 < len(self.rows) <= max(1, self.size // 4)

    @property
    def rare_samples(self) -> list[int]:
        """Where many fail, the fault is not theirs."""
        return self.samples if len(self.samples) <= self.size / 4 else []


@dataclass(frozen=True)
class Remainder:
    """An epoch's last batch, which fails for being short."""

    size: int
    batch_size: int
    data_size: int | None
    origin: Origin
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSpread:
    """How a layer's output differs over a batch, as a share of its size: untrained, and trained."""

    layer: str
    before: float
    after: float


@dataclass(kw_only=True)
class Replay:
    carries_state: bool = False
    data_size: int | None = None
    largest_weight: tuple[str, float] = ("", 0.0)
    eps: float | None = None
    samples_seen: set[int] = field(default_factory=set)
    # Each layer's largest output at the end; and by step, the largest logit with its layer.
    activations: dict[str, float] = field(default_factory=dict)
    attention_logits: dict[int, tuple[str, float]] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    # The rank on which it arose, unless it did on all.
    rank: int | None = None
    batch: BadBatch = field(default_factory=BadBatch)
    remainder: Remainder | None = None
    # An fp16 overflow in the traced step that never reached the loss.
    swallowed: Origin | None = None
    # How much ablating a layer raises the loss, at most.
    input_use: InputUse | None = None
    # Whether noise in place of a layer's output changes the loss at all.
    loss_responds: bool | None = None
    # Whether batches have the same loss once a layer treats all samples alike: it has no targets.
    loss_is_self_made: bool = False
    spreads: list[LayerSpread] = field(default_factory=list)
    # The highest learning rate of any group, at the end.
    last_rate: float | None = None


@dataclass(frozen=True, kw_only=True)
class Outliers:
    field: str
    samples: list[int]
    largest: float
    typical: float


@dataclass(kw_only=True)
class ScanReport:
    total: int | None = None
    scanned: int = 0
    forwarded: int = 0
    outliers: Outliers | None = None
    # The first batch that failed, with the bad samples of all; and the buffer that it spoilt.
    batch: BadBatch | None = None
    origin: Origin = field(default_factory=Origin)
    buffer: str | None = None
    # The rank that has that batch, or that alone fails on it.
    rank: int | None = None
    remainders: list[Remainder] = field(default_factory=list)
    # Set where the loss is not finite in evaluation mode alone.
    origin_in_evaluation: Origin | None = None


@dataclass(kw_only=True)
class WeightReport:
    """Names of the weights that require a gradient and are not trained, by the reason."""

    # They get a gradient and are in no optimizer: for certain by mistake, and perhaps on purpose.
    left_out: list[str] = field(default_factory=list)
    perhaps_frozen: list[str] = field(default_factory=list)
    # They are in an optimizer and get no gradient: though the loss depends on them, and the rest.
    cut_off: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    # The lines that use weights which get a gradient, and that neither model nor optimizer holds.
    outside: list[str] = field(default_factory=list)
    # They have a gradient after the backward pass, and none of their optimizer's has at its step.
    zeroed: list[str] = field(default_factory=list)
    # Their gradient from the loss's main term cancels, and another term trains them.
    side_terms_only: list[str] = field(default_factory=list)
    behind_checkpoint: bool = False
    # The optimizer holds this many tensors that are not the model's, and that nothing uses.
    strays: int = 0
    none_trained: bool = False


@dataclass(frozen=True, kw_only=True)
class ScheduleReport:
    """The schedule, played to the job's end. Each is the number of steps before it happens."""

    negative_after: int | None = None
    raises_after: int | None = None
    error: str = ""
    # From then on, every rate is next to nothing; or is held at `floor` times its peak.
    spent_after: int | None = None
    level_after: int | None = None
    floor: float = 1.0
    # The step of its peak, and that peak over the highest rate in the steps that will be run.
    peak_step: int = 0
    untested_rise: float = 1.0
    # The step at which it first comes near its peak, and the share of the rest that stays near.
    warm_step: int = 1
    peak_share: float = 1.0
    peak_rate: float = 0.0
    # The highest rate that its optimizers were built with, where that is known.
    built_rate: float = 0.0
    # The rate at even steps through the job, as a share of its peak; 1 until the warmup ends.
    shape: list[float] = field(default_factory=lambda: [1.0])


@dataclass(frozen=True, kw_only=True)
class BadTarget:
    loss: str
    domain: str
    low: float
    high: float
    source: str | None


@dataclass(kw_only=True)
class Audit:
    """A few steps, watched for what spoils a job without breaking it."""

    weights: WeightReport = field(default_factory=WeightReport)
    schedule: ScheduleReport = field(default_factory=ScheduleReport)
    bad_target: BadTarget | None = None
    # A loss that takes logits was given probabilities: its name, and the line.
    squashed_twice: tuple[str, str | None] | None = None
    swallowed: Origin | None = None
    # A sample of the first step's output, to set beside that of fp32.
    output: list[float] = field(default_factory=list)
