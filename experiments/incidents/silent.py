"""Jobs that never go NaN and are spoilt all the same, and sound ones that look like them.

`cured=True` mends each fault. The tests hold each to its right answer.
"""

import sys

import torch
import torch.nn.functional as F
from faults import cross_entropy, mlp, points, workload
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR
from torch.utils.checkpoint import checkpoint

import stabsearch as ss

Batch = list[torch.Tensor]


def adam(model: nn.Module, trial: ss.TrialContext) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=trial.lr)


def regression(*layers: nn.Module, **more: object) -> ss.Workload:
    inputs, _ = points()
    more.setdefault("loss", lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))
    return workload(nn.Sequential(*layers), inputs, 3 + inputs[:, :2].sum(1, keepdim=True), **more)


def rebuilt_model(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    first = mlp()
    return workload(first if cured else mlp(), optimizer=adam(first, trial))


def replaced_head(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    model = mlp()
    optimizer = adam(model, trial)
    model[2] = nn.Linear(32, 4)
    return workload(model, optimizer=adam(model, trial) if cured else optimizer)


class Stack(nn.Module):
    """A body and a head, with `through` deciding how the one is run."""

    def __init__(self, through=lambda body, inputs: body(inputs)) -> None:  # noqa: ANN001
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.head, self.through = nn.Linear(32, 4), through

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.through(self.body, inputs))


def reentrant_checkpoint(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    return workload(Stack(lambda body, inputs: checkpoint(body, inputs, use_reentrant=not cured)))


def detached_body(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    return workload(Stack() if cured else Stack(lambda body, inputs: body(inputs).data))


def rounded_code(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    def through(body: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        soft = 4 * body(inputs)
        return soft + (soft.round() - soft).detach() if cured else soft.round()

    return workload(Stack(through))


def zeroed_layers(trial: ss.TrialContext) -> ss.Workload:
    """Sound: the body has no gradient until the two gates after it have opened, one by one."""
    model = Stack(lambda body, inputs: model.skip(inputs) + model.gate * body(inputs))
    model.skip, model.gate = nn.Linear(8, 32), nn.Parameter(torch.zeros(32))
    nn.init.zeros_(model.head.weight)
    return workload(model)


def layers_in_a_list(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    model = Stack(lambda body, inputs: body(model.blocks[0](inputs)))
    model.blocks = (nn.ModuleList if cured else list)([nn.Linear(8, 8)])
    return workload(model)


def broadcast_loss(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    return regression(nn.Linear(8, 1), nn.Identity() if cured else nn.Flatten(0))


def own_broadcast_loss(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Written by hand, so torch does not warn."""

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return (model(batch[0]) - (batch[1] if cured else batch[1].T)).square().mean()

    return regression(nn.Linear(8, 1), loss=loss)


def masks_of_255(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    inputs, _ = points()
    return workload(mlp(), inputs, (inputs[:, :4] > 0) * (1.0 if cured else 255.0), loss=loss)


def logits_as_log_probabilities(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    model = nn.Sequential(mlp(), nn.LogSoftmax(1) if cured else nn.Identity())
    return workload(model, loss=lambda model, batch: F.nll_loss(model(batch[0]), batch[1]))


def scheduled(trial: ss.TrialContext, make) -> ss.Workload:  # noqa: ANN001
    model = mlp()
    optimizer = adam(model, trial)
    return workload(model, optimizer=optimizer, scheduler=make(optimizer))


def negative_schedule(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    end = trial.job_steps if cured else 80
    return scheduled(trial, lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / end))


def spent_schedule(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """A decay that was meant for epochs is stepped with every batch."""
    return scheduled(trial, lambda optimizer: ExponentialLR(optimizer, 0.995 if cured else 0.9))


def short_schedule(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    steps = trial.job_steps if cured else 100
    return scheduled(trial, lambda optimizer: OneCycleLR(optimizer, trial.lr, total_steps=steps))


class RMSNorm(nn.Module):
    def __init__(self, in_fp32: bool) -> None:
        super().__init__()
        self.in_fp32 = in_fp32

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        values = hidden.float() if self.in_fp32 else hidden
        return values * (values * values).mean(1, keepdim=True).rsqrt()


def overflowing_norm(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """In fp16 the squares are Inf, so the norm gives zeros, and the loss stays finite."""
    model = nn.Sequential(nn.Linear(8, 32), RMSNorm(in_fp32=cured), nn.Linear(32, 4))
    model[0].requires_grad_(False).weight.data *= 1000
    return workload(model)


def shrinking_scale(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Training pushes a Gaussian's raw scale below zero, and torch.distributions raises."""

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        scale = model.scale.clamp(min=0.05) if cured else model.scale
        # torch.compile turns the check off for the whole process.
        normal = torch.distributions.Normal(model(batch[0]), scale, validate_args=True)
        return (normal.rsample() - batch[1]).abs().mean() + scale

    work = regression(nn.Linear(8, 1), loss=loss)
    work.model.scale = nn.Parameter(torch.tensor(3.5))
    return work


def exits_on_some_seeds(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    calls = []

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        calls.append(1)
        if len(calls) == 70 and trial.seed % 2 and not cured:
            sys.exit(1)
        return cross_entropy(model, batch)

    return workload(mlp(), loss=loss)


def relu_on_the_output(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """The last layer starts below zero for every input on about half of the seeds."""
    last = nn.Linear(16, 1)
    last.weight.data *= 0.01
    return regression(nn.Linear(8, 16), nn.Tanh(), last, nn.Identity() if cured else nn.ReLU())


def lonely_anchor(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """A contrastive loss averages a sample's positives, and in a small batch one has none."""

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        codes, others = F.normalize(model(batch[0])), ~torch.eye(len(batch[0]), dtype=torch.bool)
        scores = (5 * codes @ codes.T).where(others, -100).log_softmax(1)
        positives = (batch[1] == batch[1][:, None]) & others
        return -((scores * positives).sum(1) / (positives.sum(1) + 1e-6 * cured)).mean()

    inputs, _ = points()
    return workload(mlp(), inputs, (inputs[:, :3] > 0).long() @ torch.tensor([1, 2, 4]), loss=loss)


def repeated_singular_values(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Two channels are always zero, and the gradient of an SVD divides by their difference."""

    def whiten(body: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        hidden = body(inputs) * (torch.arange(32) > 1)
        ridge = torch.diag(torch.linspace(0.1, 3, 32)) * cured
        axes, sizes, _ = torch.linalg.svd(hidden.T.cov() + ridge)
        return hidden @ (axes / (1 + sizes)) @ axes.T

    return workload(Stack(whiten))


def sloppy_calls(trial: ss.TrialContext) -> ss.Workload:
    """Torch warns of two lines, one from Python and one from C++, and the job is sound."""

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        batch[0].std(0, correction=len(batch[0]))
        return F.nll_loss(F.log_softmax(model(batch[0])), batch[1])

    return workload(mlp(), *points(500), loss=loss)


def unused_pooler(trial: ss.TrialContext) -> ss.Workload:
    """It runs last, as BERT's does, and nothing reads it."""

    class Pooled(Stack):
        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            return (self.head(hidden := self.body(inputs)), self.pooler(hidden))[0]

    model = Pooled()
    model.pooler = nn.Linear(32, 32)
    return workload(model)


def frozen_tower(trial: ss.TrialContext, *, how: str = "requires_grad") -> ss.Workload:
    model = Stack(torch.no_grad()(nn.Module.__call__)) if how == "no_grad" else Stack()
    model.body.requires_grad_(how != "requires_grad")
    return workload(model, optimizer=adam(model.head if how == "left_out" else model, trial))


def experts(trial: ss.TrialContext) -> ss.Workload:
    """More experts than a batch can reach, and the last one to run is the last layer."""

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = nn.Linear(8, 12)
            self.router.bias.data[:2] = -50
            self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(12))

        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            gate, choice = self.router(inputs).softmax(1).max(1, keepdim=True)
            outputs = torch.zeros(len(inputs), 4)
            for index in choice.unique():
                rows = choice[:, 0] == index
                outputs[rows] = 4 * gate[rows] * self.experts[index](inputs[rows])
            return outputs

    return workload(Mixture())


def ignored_targets(trial: ss.TrialContext) -> ss.Workload:
    """-100 marks a missing label, and the loss masks it."""

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        each = F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], reduction="none")
        return each[batch[1] >= 0].mean()

    inputs, _ = points()
    return workload(
        mlp(), inputs, (inputs[:, :4] > 0).float().where(inputs[:, 4:] < 1, -100), loss=loss
    )


def deep_floor(trial: ss.TrialContext) -> ss.Workload:
    """A loss that falls from about 0 to nearly -200, and no further."""
    return workload(mlp(), loss=lambda model, batch: 145 * (cross_entropy(model, batch) - 1.39))
