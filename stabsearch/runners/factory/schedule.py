"""The rate at each step: a linear warmup, or the user's own scheduler."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stabsearch.core.trial import TrialSpec
from stabsearch.instrument.rates import rate_of, warmup_factor
from stabsearch.runners.factory.workload import Workload


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


class Schedule:
    def __init__(
        self, workload: Workload, optimizers: Sequence[torch.optim.Optimizer], spec: TrialSpec
    ) -> None:
        self._schedulers = as_list(workload.scheduler)
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        scheduled = [getattr(scheduler, "optimizer", None) for scheduler in self._schedulers]
        # Of several optimizers, one without a scheduler of its own still gets the warmup.
        self._peaks = [
            (group, float(group["lr"]))
            for optimizer in optimizers
            if optimizer not in scheduled and None not in scheduled
            for group in optimizer.param_groups
            if group.get("lr") is not None
        ]
        self._spec = spec
        self._job_steps = spec.job_steps
        self._start = workload.start_step
        self._taken = 0
        # A skipped first update is no misuse of the scheduler.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step")
        for scheduler in self._schedulers:
            if not _needs_loss(scheduler):
                for _ in range(self._start - getattr(scheduler, "last_epoch", self._start)):
                    scheduler.step()
        self._warm()

    @property
    def rates(self) -> list[float]:
        return [rate_of(group) for group in self._groups]

    def advance(self, loss: float) -> None:
        self._taken += 1
        # Past the job's end the rate is held: some schedulers raise when stepped further.
        if self._taken < self._job_steps:
            for scheduler in self._schedulers:
                scheduler.step(*([loss] if _needs_loss(scheduler) else []))
        self._warm()

    def play(self) -> Iterator[list[float]]:
        """The rates of the job's remaining steps, without training."""
        # A scheduler that waits for a plateau holds its rate, since there is no loss to give it.
        movers = [each for each in self._schedulers if not _needs_loss(each)]
        # In a job that resumes, `job_steps` may count from the checkpoint or from the very start.
        done = max(
            [self._start, *(getattr(s, "last_epoch", 0) - self._taken for s in self._schedulers)]
        )
        end = self._job_steps - done if 0 <= done < self._job_steps else self._job_steps
        while movers and self._taken < end:
            yield self.rates
            self._taken += 1
            if self._taken < end:
                for scheduler in movers:
                    scheduler.step()
            self._warm()

    def _warm(self) -> None:
        step = self._start + self._taken + 1
        warmup = self._spec.warmup_steps
        if step <= warmup:
            factor = warmup_factor(step, warmup, self._spec.settings.cell.warmup_start)
            for group, peak in self._peaks:
                group["lr"] = peak * factor


def _needs_loss(scheduler: Any) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
