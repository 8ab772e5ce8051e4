"""A job in a plain loop that shares no code with stabsearch's."""

import math
from collections.abc import Iterator

import torch
from factory import Job

import stabsearch as ss


def build(job: Job, lr: float, seed: int, steps: int, warmup: int) -> ss.Workload:
    torch.manual_seed(seed)
    settings = {"lr": lr, "warmup_steps": warmup, "batch_size": job.batch_size, "job_steps": steps}
    return job(ss.TrialContext(**settings, precision="fp32", seed=seed, device="cpu"))


def listed(one_or_more: object) -> list:
    return list(one_or_more) if isinstance(one_or_more, list | tuple) else [one_or_more]


def shuffled_rows(job: Job, seed: int) -> Iterator[torch.Tensor]:
    generator, size = torch.Generator().manual_seed(seed), len(job.data()[0])
    while True:
        order = torch.randperm(size, generator=generator)
        for end in range(job.batch_size, size + 1, job.batch_size):
            yield order[end - job.batch_size : end]


class Run:
    """One run, which can be carried on. `steps` and `warmup` are those of its schedule."""

    def __init__(self, job: Job, lr: float, seed: int, steps: int, warmup: int) -> None:
        self.work = build(job, lr, seed, steps, warmup)
        self._rows = shuffled_rows(job, seed)
        self.steps = 0
        self.broke = False

    def train_to(self, step: int) -> "Run":
        work = self.work
        work.model.train()
        while self.steps < step and not self.broke:
            loss = work.loss(work.model, work.data[next(self._rows)])
            self.steps += 1
            self.broke = not math.isfinite(loss.item())
            work.model.zero_grad()
            loss.backward()
            for each in listed(work.optimizer) + listed(work.scheduler):
                each.step()
        return self

    @torch.no_grad()
    def held_out_loss(self, samples: int | None = None) -> float:
        if self.broke:
            return math.nan
        return self.work.loss(self.work.model.eval(), self.work.validation[:samples]).item()
