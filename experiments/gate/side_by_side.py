"""Many runs of a job at once, under vmap: a plain `Run` for each, and several times quicker."""

from collections.abc import Collection
from functools import partial

import torch
from factory import Job
from plain_job import build, listed, shuffled_rows
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap
from torch.optim import Optimizer


def side_by_side(
    job: Job,
    runs: list[tuple[float, int]],
    evaluate_at: Collection[int],
    samples: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Trains each (rate, seed) on the job's real schedule, up to the last of `evaluate_at`.

    Returns the training loss by run and step, and the held-out loss on `samples` by run and
    evaluation. Both are NaN from a run's first loss that is not finite.
    """
    works = [build(job, lr, seed, job.job_steps, job.warmup_steps) for lr, seed in runs]
    model = works[0].model
    weights, buffers = stack_module_state([work.model for work in works])
    # Frozen weights are the same in every run, so the model's own are used.
    weights = {name: each for name, each in weights.items() if each.requires_grad}
    stacked = {own: weights[name] for name, own in model.named_parameters() if name in weights}
    rates = torch.tensor([lr for lr, _ in runs])
    optimizers = [_Optimizers(each, stacked, rates) for each in listed(works[0].optimizer)]
    rows = [shuffled_rows(job, seed) for _, seed in runs]
    data, validation = job.data()

    def loss_of(state: dict, *batch: Tensor) -> Tensor:
        return job.loss(partial(functional_call, model, state), batch)

    @torch.no_grad()
    def evaluate() -> Tensor:
        model.eval()
        losses = vmap(loss_of, (0, None, None), chunk_size=4)(
            weights | buffers, *validation[:samples]
        )
        model.train()
        return losses

    curves = torch.zeros(len(runs), max(evaluate_at))
    readings = [evaluate()] if 0 in evaluate_at else []
    broken = torch.zeros(len(runs), dtype=torch.bool)
    for step in range(max(evaluate_at)):
        batch = data[torch.stack([next(each) for each in rows])]
        losses = vmap(loss_of)(weights | buffers, *batch)
        gradients = torch.autograd.grad(losses.sum(), list(stacked.values()))
        broken |= ~losses.isfinite()
        curves[:, step] = losses.detach().masked_fill(broken, torch.nan)
        share = job.share_of_peak(job.warmup_steps, job.job_steps, job.start_step + step)
        for optimizer in optimizers:
            optimizer.step(dict(zip(stacked, gradients, strict=True)), share)
        if step + 1 in evaluate_at:
            readings.append(evaluate().masked_fill(broken, torch.nan))
    return curves, torch.stack(readings, 1)


class _Optimizers:
    """An optimizer at a rate of 1 gives the update, which each run scales by its own rate."""

    def __init__(self, model: Optimizer, stacked: dict[Tensor, Tensor], rates: Tensor) -> None:
        (group,) = model.param_groups
        self._weights = {own: stacked[own] for own in group["params"]}
        self._updates = {own: torch.zeros_like(stacked[own]) for own in group["params"]}
        self._rates = rates
        self._decay = group["weight_decay"]
        self._decoupled = isinstance(model, torch.optim.AdamW | torch.optim.Muon)
        updates = list(self._updates.values())
        if isinstance(model, torch.optim.Muon):
            self._inner = _StackedMuon(updates, group)
            return
        options = {"momentum": group["momentum"]} if "momentum" in group else {}
        self._inner = type(model)(updates, lr=1.0, weight_decay=0.0, fused=True, **options)
        for own, state in model.state.items():
            update = self._updates[own]
            self._inner.state[update] = {
                key: value.clone() if key == "step" else value.expand_as(update).contiguous()
                for key, value in state.items()
            }

    @torch.no_grad()
    def step(self, gradients: dict[Tensor, Tensor], share: float) -> None:
        for own, update in self._updates.items():
            gradient = gradients[own]
            if self._decay and not self._decoupled:
                gradient = gradient.add(self._weights[own], alpha=self._decay)
            update.zero_().grad = gradient.contiguous()
        self._inner.step()
        for own, update in self._updates.items():
            if self._decay and self._decoupled:
                update.sub_(self._weights[own], alpha=self._decay)
            self._weights[own].addcmul_(update, self._rates.view(-1, *[1] * own.dim()), value=share)


class _StackedMuon:
    """`torch.optim.Muon` with `match_rms_adamw` for stacks of matrices, in fp32 and not bf16."""

    def __init__(self, updates: list[Tensor], group: dict) -> None:
        self._averages = {update: torch.zeros_like(update) for update in updates}
        self._group = group

    def step(self) -> None:
        momentum = self._group["momentum"]
        a, b, c = self._group["ns_coefficients"]
        for update, average in self._averages.items():
            average.lerp_(update.grad, 1 - momentum)
            x = update.grad.lerp(average, momentum)
            x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=self._group["eps"])
            for _ in range(self._group["ns_steps"]):
                gram = x @ x.mT
                x = a * x + (b * gram + c * gram @ gram) @ x
            update.sub_(x, alpha=0.2 * max(x.shape[1:]) ** 0.5)
