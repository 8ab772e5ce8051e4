"""Backward passes that a framework runs itself, inside a custom step."""

from collections.abc import Iterable

import torch

from stabsearch.runners.factory.stepper import StepContext


class Backprop:
    """One step's losses and updates.

    `ctx.backward` clears gradients and must be told the optimizer, neither of which suits a
    framework. So the framework runs the backward pass, and the trial is only told of the loss.
    """

    def __init__(self, ctx: StepContext, optimizer: torch.optim.Optimizer) -> None:
        self._stepper = ctx._stepper
        self.losses: list[torch.Tensor] = []
        self._noted = 0
        # A batch that is only being tried reaches no update, and is still a step with a loss.
        self._stepper.note_loss(optimizer, torch.zeros(()))

    @property
    def trains(self) -> bool:
        """False when a batch is only being tried: it gets its gradients, but no update."""
        return not self._stepper.is_dry

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """What to call `backward` on."""
        self.losses.append(loss.detach().float().sum())
        if not (self.trains or torch.is_grad_enabled()):  # only the loss's value is wanted
            return loss.detach().clone().requires_grad_()
        return loss.float() * (self._stepper.scale.value if self.trains else 1.0)

    def average(self) -> None:
        """After a step's last backward pass, as in DDP: hooks may read or clip the gradients."""
        self._stepper.average(self._stepper.assembly.optimizers)

    def update(self, optimizer: torch.optim.Optimizer, returned: Iterable[torch.Tensor]) -> None:
        """What the step will return is read with the update, which saves waiting for it again."""
        for loss in self.losses[self._noted :]:
            self._stepper.note_loss(optimizer, loss)
        self._noted = len(self.losses)
        for value in returned:
            self._stepper.readings.add(None, value)
        self._stepper.update([optimizer])
