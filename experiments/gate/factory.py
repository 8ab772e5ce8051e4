"""A live job: an ordinary factory, with its own length, warmup, batch size and schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from models import reconstruct
from samples import Split
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import stabsearch as ss

# Jobs up to this length have targets of their own.
SHORT_JOB_STEPS = 3000
DECAYS = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


@dataclass(frozen=True)
class Job:
    model: Callable[[], nn.Module]
    data: Callable[[], Split]
    loss: Callable
    optimizer: str
    decay: str
    batch_size: int = 32
    # Left out of all tuning.
    held_out: bool = False
    job_steps: int = 20_000
    warmup_steps: int = 200
    # None is the optimizer's default.
    weight_decay: float | None = None
    norm: str = "none"
    pretrained: bool = False
    # A resumed job runs `job_steps` more, from the optimizer's state after `start_step`.
    start_step: int = 0
    optimizer_state: Callable[[], dict] | None = None

    def __call__(self, trial: ss.TrialContext) -> ss.Workload:
        model = self.model()
        data, validation = self.data()
        optimizers = self.optimizers(model, trial.lr)
        schedule = partial(self.share_of_peak, trial.warmup_steps, trial.job_steps)
        schedulers = [LambdaLR(each, schedule, self.start_step - 1) for each in optimizers]
        return ss.Workload(
            model=model,
            data=data,
            validation=validation,
            loss=self.loss,
            optimizer=optimizers if len(optimizers) > 1 else optimizers[0],
            scheduler=schedulers if len(schedulers) > 1 else schedulers[0],
            start_step=self.start_step,
        )

    def optimizers(self, model: nn.Module, lr: float) -> list[Optimizer]:
        weights = [each for each in model.parameters() if each.requires_grad]
        options = {"lr": lr}
        if self.weight_decay is not None:
            options["weight_decay"] = self.weight_decay
        if self.optimizer == "Muon":
            hidden = [each for each in weights[1:-2] if each.dim() == 2]
            rest = [each for each in weights if all(each is not matrix for matrix in hidden)]
            muon = torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **options)
            return [muon, torch.optim.AdamW(rest, fused=True, **options)]
        if self.optimizer == "SGD":
            options["momentum"] = 0.9
        optimizer = getattr(torch.optim, self.optimizer)(weights, fused=True, **options)
        if self.optimizer_state:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.optimizer_state()})
            optimizer.param_groups[0]["initial_lr"] = lr
        return [optimizer]

    def share_of_peak(self, warmup: int, steps: int, step: int) -> float:
        """`step` counts from the very start, and `steps` from `start_step`."""
        if step < warmup:
            return (step + 1) / warmup
        return DECAYS[self.decay]((step - warmup) / max(1, self.start_step + steps - warmup))

    @property
    def constant_loss(self) -> float:
        """The held-out loss of the best guess that ignores the input."""
        inputs, targets = self.data()[1].tensors
        if self.loss is reconstruct:
            return float(inputs.var(0).mean())
        shares = targets.flatten().bincount() / targets.numel()
        return float(torch.special.entr(shares).sum())
