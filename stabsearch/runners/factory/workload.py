"""What a factory is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol

from stabsearch.core.errors import StabsearchError

if TYPE_CHECKING:
    import torch

    from stabsearch.core.attachment import Declared
    from stabsearch.core.trial import TrialSpec
    from stabsearch.instrument.tap import Tap


@dataclass(frozen=True, kw_only=True)
class TrialContext:
    """The settings of one trial. Its length is left out: a schedule is sized for `job_steps`."""

    lr: float
    warmup_steps: int
    precision: str
    batch_size: int
    seed: int
    device: torch.device
    job_steps: int
    rank: int = 0
    world_size: int = 1


@dataclass(kw_only=True)
class Workload:
    """A model with its data, loss and optimizer."""

    model: torch.nn.Module
    """An `nn.Module`. It and each batch are moved to the device and precision for you."""
    data: Any = None
    """Samples, map-style or iterable. They are shuffled by the seed, and batched."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of those samples."""
    drop_last: bool = False
    """Leaves out an epoch's last, short batch."""
    batches: Iterable[Any] | Callable[[], Iterable[Any]] | None = None
    """In place of `data`: a `DataLoader`, another iterable, or a function that returns one. Build
    it with `trial.batch_size`."""
    loss: Callable[[Any, Any], Any] | None = None
    """`loss(model, batch)` gives a scalar, or a dict in which `loss` is optimised and the rest are
    recorded. It runs under autocast."""
    step: Callable[[Any, Any], Any] | None = None
    """In place of `loss`: `step(ctx, batch)`, for several losses or optimizers."""
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None
    """One or a list, built from `trial.lr`. By default AdamW."""
    scheduler: Any = None
    """One or a list, stepped after every step. It must then do the warmup itself."""
    max_grad_norm: float | None = None
    """Clips the gradients. The config's own value overrides it."""
    micro_batch_size: int | None = None
    """Accumulates gradients over passes of this size."""
    batch_dim: int | None = None
    """The axis of the samples in `batches`, where their shapes leave it open."""
    start_step: int = 0
    """For a job that resumes: the schedule starts after this step."""
    validation: Any = None
    """Held-out data, in any form that `data` or `batches` takes."""
    evaluate: Callable[[Any, Any], Any] | None = None
    """`evaluate(model, batch)` scores a held-out batch, lower being better. By default `loss`."""

    def __post_init__(self) -> None:
        micro = self.micro_batch_size
        problems = {
            "give exactly one of `data` (samples) and `batches` (ready batches)": (
                (self.data is None) == (self.batches is None)
            ),
            "give exactly one of `loss(model, batch)` and `step(ctx, batch)`": (
                (self.loss is None) == (self.step is None)
            ),
            "`loss` and `step` must be functions, such as `lambda model, batch: ...`": (
                not callable(self.step if self.loss is None else self.loss)
            ),
            "`collate` and `drop_last` apply to `data` only; set them on your own loader": (
                self.batches is not None and (self.collate is not None or self.drop_last)
            ),
            "`micro_batch_size` cannot split a custom `step`; accumulate inside the step": (
                self.step is not None and micro is not None
            ),
            "a `scheduler` needs its `optimizer` passed too": (
                self.scheduler is not None and self.optimizer is None
            ),
            "`micro_batch_size` must be a whole number above 0": (
                micro is not None and not (isinstance(micro, Integral) and micro > 0)
            ),
            "`max_grad_norm` must be above 0; leave it out for no clipping": (
                self.max_grad_norm is not None and not self.max_grad_norm > 0
            ),
            "`evaluate` needs held-out data: give `validation` too": (
                self.evaluate is not None and self.validation is None
            ),
            "`evaluate` must be a function, such as `lambda model, batch: ...`": (
                self.evaluate is not None and not callable(self.evaluate)
            ),
            "`batch_dim` must be 0, or 1 for time-major batches": (
                self.batch_dim not in (None, 0, 1)
            ),
            "`start_step` must be 0 or more": self.start_step < 0,
        }
        for problem, present in problems.items():
            if present:
                raise StabsearchError(f"Workload: {problem}.")


class FrameworkLoop(Protocol):
    """A framework's own training loop, with one trial's settings."""

    # The one that it was built with.
    precision: str
    # These two and `data_size` are known once it has begun to fit.
    evaluates: bool
    has_scheduler: bool

    @property
    def data_size(self) -> int | None: ...

    def declared(self) -> Declared:
        """Its own settings. It may set the loop up, which then cannot be fitted."""

    def samples(self) -> Workload | None:
        """Its data with its loss, where samples can be tried by themselves."""

    def fit(self, tap: Tap, spec: TrialSpec, *, is_trial: bool) -> None:
        """Unless it `is_trial`, it also saves, logs and evaluates as its user has set."""


@dataclass(kw_only=True)
class FrameworkWorkload(Workload):
    """What the adapters return. Of a `Workload`'s fields it has only the model."""

    loop: FrameworkLoop
    # What `report.launch` needs to write settings as the framework's own arguments. JSON-safe.
    launch: dict[str, Any]

    def __post_init__(self) -> None: ...
