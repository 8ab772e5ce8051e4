"""The long job's guard: all that users see of this package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.guard.arguments import AbortOn, Number, RewindOptions, averages_in
from stabsearch.guard.history import Rewind
from stabsearch.guard.step_judge import StepJudge, TrainingBroke

__all__ = ["Guard", "TrainingBroke"]
_FOUND_LATER = nn.Module()


class Guard:
    """Stops a job that has broken, or rewinds it. Call `step` once an optimizer step, on each rank.

    Args:
        model: A module or a list. Without one, only the loss is watched.
        optimizer: One or a list. A new guard on the same optimizer replaces the old one.
        scaler: The `GradScaler`, with fp16.
        abort_on_nan_loss: Whether a NaN loss stops the job. Each of these is true by default.
        abort_on_inf_loss: Whether an infinite loss does.
        abort_on_bad_gradients: Whether a non-finite gradient that is applied does, or overflows
            without end.
        abort_on_bad_parameters: Whether a weight or a buffer that is not finite does.
        abort_on_divergence: Whether a finite loss that is broken does, or a dead model.
        sweep: A sweep's folder, whose healthy runs show what the job should reach.
        scheduler: One or a list, to be rewound with the weights.
        averages: Moving averages of the weights: a module, or a list of modules or tensors.
        rewind: Whether a break takes the job back to a snapshot, in place of raising.
        max_rewinds: It gives up after this many in a row. By default 8.
        snapshot_every: The steps between snapshots. By default a fiftieth of the steps so far,
            from 25 to 500.
        snapshot_gb: The most that one rank's snapshots may take. By default its part of a quarter
            of the memory, or of half of the free disk.
        snapshot_dir: A folder to keep them in, in place of the memory.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        scaler: Any = None,
        abort_on_nan_loss: bool = True,
        abort_on_inf_loss: bool = True,
        abort_on_bad_gradients: bool = True,
        abort_on_bad_parameters: bool = True,
        abort_on_divergence: bool = True,
        sweep: str | Path | None = None,
        scheduler: Any = None,
        averages: Any = None,
        rewind: bool = False,
        max_rewinds: int = 8,
        snapshot_every: int | None = None,
        snapshot_gb: float | None = None,
        snapshot_dir: str | Path | None = None,
    ) -> None:
        on = AbortOn(
            nan_loss=abort_on_nan_loss,
            inf_loss=abort_on_inf_loss,
            bad_gradients=abort_on_bad_gradients,
            bad_parameters=abort_on_bad_parameters,
            divergence=abort_on_divergence,
        )
        options = RewindOptions(
            max_rewinds=max_rewinds,
            snapshot_every=snapshot_every,
            snapshot_gb=snapshot_gb,
            snapshot_dir=snapshot_dir,
        )
        self._judge = StepJudge(on, sweep, options if rewind else None, averages_in(averages))
        if model is not _FOUND_LATER:
            self._judge.watch(model, optimizer, scaler, scheduler)

    def __del__(self) -> None:
        # The optimizer outlives a guard that is dropped, and would go on calling its hooks.
        if hasattr(self, "_judge"):
            self._judge.retire()

    @property
    def rewinds(self) -> list[Rewind]:
        return self._judge.rewinds

    @property
    def warnings(self) -> list[str]:
        """What may be broken or may be intended. Each is also logged."""
        return self._judge.warnings

    @staticmethod
    def for_trainer(**options: Any) -> Any:
        """A callback for Hugging Face's Trainer. It takes Guard's options."""
        with needing_extra("huggingface"):
            from stabsearch.integrations.huggingface.callback import GuardCallback
        return GuardCallback(Guard._unattached(options))

    @staticmethod
    def for_lightning(**options: Any) -> Any:
        """A callback for Lightning's Trainer. It takes Guard's options."""
        with needing_extra("lightning"):
            from stabsearch.integrations.lightning.callback import GuardCallback
        return GuardCallback(Guard._unattached(options))

    def step(self, loss: Number | Mapping[str, Number], *, grad_norm: Number | None = None) -> None:
        """Judge the step just taken, and raise `TrainingBroke` if the job cannot go on.

        Args:
            loss: A tensor, a number, or a dict of them. Its "loss" is the total, or else they
                are added.
            grad_norm: The gradient's norm, if you already have it.
        """
        if broke := self._judge.see(loss, grad_norm):
            raise broke

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and lists, which later releases keep loading."""
        return self._judge.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._judge.load_state_dict(state)

    @staticmethod
    def _unattached(options: Mapping[str, Any]) -> StepJudge:
        if given := options.keys() & {"model", "optimizer", "scaler", "scheduler"}:
            raise StabsearchError(f"A callback finds the {min(given)} by itself. Leave it out.")
        return Guard(_FOUND_LATER, **options)._judge
