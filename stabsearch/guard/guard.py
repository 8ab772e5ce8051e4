"""The long job's guard: all that users see of this package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.guard.step_judge import Number, StepJudge, TrainingBroke

__all__ = ["Guard", "TrainingBroke"]


class Guard:
    """Stops a job that has broken. Call `step(loss)` once per optimizer step, on every rank.

    guard = ss.Guard(model, optimizer)
    for batch in loader:
        ...                 # backward, optimizer.step(), your logging
        guard.step(loss)    # raises TrainingBroke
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
    ) -> None:
        self._judge = StepJudge(
            on_nan=abort_on_nan_loss,
            on_inf=abort_on_inf_loss,
            on_gradients=abort_on_bad_gradients,
            on_parameters=abort_on_bad_parameters,
            on_divergence=abort_on_divergence,
            sweep=sweep,
        )
        self._judge.watch(model, optimizer, scaler)

    @staticmethod
    def for_trainer(**options: Any) -> Any:
        """A callback for Hugging Face's Trainer. It takes `sweep` and the `abort_on_` options."""
        with needing_extra("huggingface"):
            from stabsearch.integrations.huggingface.callback import GuardCallback
        return GuardCallback(Guard._unattached(options))

    @staticmethod
    def for_lightning(**options: Any) -> Any:
        """A callback for Lightning's Trainer. It takes `sweep` and the `abort_on_` options."""
        with needing_extra("lightning"):
            from stabsearch.integrations.lightning.callback import GuardCallback
        return GuardCallback(Guard._unattached(options))

    def step(self, loss: Number | Mapping[str, Number], *, grad_norm: Number | None = None) -> None:
        """Judge the step just taken. Of named losses, "loss" is the total; else they are added."""
        if broke := self._judge.see(loss, grad_norm):
            raise broke

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and lists, which later releases keep loading."""
        return self._judge.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._judge.load_state_dict(state)

    @staticmethod
    def _unattached(options: Mapping[str, Any]) -> StepJudge:
        if given := options.keys() & {"model", "optimizer", "scaler"}:
            raise StabsearchError(f"A callback finds the {min(given)} by itself. Leave it out.")
        return Guard(**options)._judge
