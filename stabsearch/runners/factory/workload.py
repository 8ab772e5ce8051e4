"""What a factory is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from stabsearch.core.errors import StabsearchError

if TYPE_CHECKING:
    import torch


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
    """A model with its data, loss and optimizer. docs/factory.md describes each field."""

    model: torch.nn.Module
    data: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    drop_last: bool = False
    batches: Iterable[Any] | Callable[[], Iterable[Any]] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    step: Callable[[Any, Any], Any] | None = None
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None
    scheduler: Any = None
    max_grad_norm: float | None = None
    micro_batch_size: int | None = None
    batch_dim: int | None = None
    start_step: int = 0
    validation: Any = None
    evaluate: Callable[[Any, Any], Any] | None = None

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


@dataclass(kw_only=True)
class FrameworkWorkload(Workload):
    """What the adapters return."""

    # What `report.launch` needs to write settings as the framework's own arguments. JSON-safe.
    launch: dict[str, Any]
    steps_per_epoch: int | None = None
    # The user has a hook that takes batches to the device, so a trial leaves them on the host.
    moves_batches: bool = False
