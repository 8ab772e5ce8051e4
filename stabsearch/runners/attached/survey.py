"""The first look at a script: whether its rate can be steered, and what its own settings are.

A few steps are taken at a rate too small to matter. The loop is then fast-forwarded, which shows
its schedule, its evaluations and perhaps its end.
"""

import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stabsearch.core.attachment import Survey
from stabsearch.core.trial import TrialSpec
from stabsearch.core.worker_reports import ScheduleReport
from stabsearch.hook.optimizer import options_of
from stabsearch.instrument.discovery import instances_of
from stabsearch.instrument.rates import rate_of
from stabsearch.instrument.tap import Tap
from stabsearch.instrument.traits import (
    is_normalised,
    is_pretrained,
    optimizer_report,
    parameter_count,
    shrinkage_of,
)
from stabsearch.instrument.watcher import weights_of
from stabsearch.mapping.space import usual_limit
from stabsearch.runners.attached.fast_forward import FastForward
from stabsearch.runners.attached.frameworks import Framework, running_framework
from stabsearch.runners.attached.loop_bound import LoopBound
from stabsearch.runners.attached.order import WAITING_MARK
from stabsearch.runners.attached.rate_check import MOST_STEPS, RateCheck
from stabsearch.runners.attached.run import Channel, Run
from stabsearch.runners.attached.schedules import ScheduleReader

# It fast-forwards for this share of the job's time, or these seconds, and at least these steps.
FAST_FORWARD_SHARE = 0.01
FAST_FORWARD_SECONDS = (2.0, 60.0)
FAST_FORWARD_STEPS = 10
UNKNOWN_JOB_SECONDS = 500.0
# Where nothing states the length, it goes on this much longer in the hope of reaching the end.
SECONDS_TO_FIND_THE_END = 30.0
_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class SurveyRun(Run):
    def __init__(self, tap: Tap, spec: TrialSpec, channel: Channel) -> None:
        """A `job_steps` of 0 asks for the job's length too."""
        super().__init__(tap, spec, channel)
        self._rate_check = RateCheck(self)
        # For each optimizer, the group that its rate is read from, and that rate as it was built.
        self._built_rates: dict[int, tuple[int, float]] = {}
        self._optimizers: dict[int, Optimizer] = {}
        # Of each optimizer that joins later: its first step, and its highest rate by `_harshness`.
        self._stages: dict[int, tuple[int, float]] = {}
        self._schedule: ScheduleReader | None = None
        self._framework: Framework | None = None
        self._stated_steps: int | None = None
        self._loop_bound: LoopBound | None = None
        # The length by the script's own variables, and the name of the one that gave it.
        self._bound: tuple[int, str] | None = None
        self._seeks_the_end = False
        self._autocast_types: set[torch.dtype] = set()
        self._is_pretrained = False
        # Each loader's iterator, with a step and the batches that it had given by then.
        self._loaders: dict[Any, tuple[int, int]] = {}
        self._steps_per_epoch: int | None = None
        self._fast_forward: FastForward | None = None
        self._deadline = math.inf
        # Of each step that was fast-forwarded: its passes that led to no loss, and their cost.
        self._idle: list[tuple[int, float]] = []
        self._note_autocasts()

    def _note_autocasts(self) -> None:
        enter: Any = torch.autocast.__enter__

        def noting(autocast: Any) -> Any:
            if autocast._enabled and not torch.compiler.is_compiling():
                self._autocast_types.add(autocast.fast_dtype)
            return enter(autocast)

        torch.autocast.__enter__ = noting  # type: ignore[method-assign]
        self.changes.callback(setattr, torch.autocast, "__enter__", enter)

    def optimizer_built(self) -> None:
        super().optimizer_built()
        for optimizer in self.tap.optimizers:
            self._built_rates.setdefault(self.tap.number_of(optimizer), _built_rate(optimizer))

    def before_backward(self, loss: Tensor) -> None:
        if self._fast_forward:
            self._fast_forward.see_loss(loss)

    def before_update(self, optimizer: Optimizer) -> None:
        number = self.tap.number_of(optimizer)
        if not self._schedule:
            self._optimizers[number] = optimizer
        elif number not in self._optimizers:
            step, highest = self._stages.get(number, (self.tap.steps + 1, 0.0))
            now = _harshness(optimizer, [*map(rate_of, optimizer.param_groups)])
            self._stages[number] = step, max(highest, now)

    def after_step(self) -> None:
        if not self._schedule:
            self._begin()
        assert self._schedule
        if not self._fast_forward:
            self.time_step()
            self._schedule.see_step()
            self._rate_check.see_step(self._optimizers)
            if self._rate_check.updates == 2:
                self._count_an_epoch()
            if self._rate_check.has_passed:
                self._begin_fast_forward()
            return
        self._idle.append(self._fast_forward.end_step())
        self._schedule.see_step(after_evaluation=self._idle[-1][0] > min(self._idle)[0])
        is_past_the_job = 0 < self.spec.job_steps < self.tap.steps
        if is_past_the_job or (self._has_seen_enough() and not self._goes_on_to_the_end()):
            self._end()

    def _begin(self) -> None:
        if not self.tap.losses:
            self.cannot_attach("it calls `backward` on no single loss")
        self._optimizers = dict(sorted(self._optimizers.items()))
        self._schedule = ScheduleReader(self._optimizers)
        self._framework = running_framework()
        self._stated_steps = self._framework.steps_left if self._framework else None
        self._loop_bound = None if self._framework else LoopBound(self.tap.steps)
        self._is_pretrained = is_pretrained(self.model)
        for loader in instances_of(_BaseDataLoaderIter):
            if hasattr(loader._index_sampler, "__len__") and hasattr(loader._dataset, "__len__"):
                self._loaders[loader] = self.tap.steps, loader._num_yielded

    def _count_an_epoch(self) -> None:
        for loader, (step, drawn) in self._loaders.items():
            if (batches := loader._num_yielded - drawn) > 0:
                self._steps_per_epoch = math.ceil(len(loader) * (self.tap.steps - step) / batches)
        self._loaders = {}

    def _begin_fast_forward(self) -> None:
        self.result.steps = self.tap.steps
        job_seconds = self.spec.job_steps * self.step_seconds or UNKNOWN_JOB_SECONDS
        least, most = FAST_FORWARD_SECONDS
        seconds = min(max(least, FAST_FORWARD_SHARE * job_seconds), most)
        # A framework states its length, and evaluates when it is asked to.
        self._deadline = time.thread_time() + (0.0 if self._framework else seconds)
        self._fast_forward = FastForward(self.tap, skips_evaluation=True, on_pass=self._end_if_late)
        self.changes.callback(self._fast_forward.close)
        self.channel.mark(WAITING_MARK)

    @property
    def _tested_steps(self) -> int | None:
        return self.spec.experiment.audit_for if self.spec.experiment else None

    def _has_seen_enough(self) -> bool:
        schedule = self._schedule
        assert schedule
        if len(self._idle) < FAST_FORWARD_STEPS or time.thread_time() < self._deadline:
            return False
        if schedule.pace(self._steps_per_epoch) and (self.spec.job_steps or self._stated_steps):
            return True
        # A rate that is below the one it was built with may rise again at the next epoch.
        is_low = self._first_peak < self._built[1]
        patience = (self._steps_per_epoch or 0) if is_low else 0
        return schedule.steps_since_peak > patience or schedule.steps < self.tap.steps

    def _goes_on_to_the_end(self) -> bool:
        """Read the loop's bound. Without any length, an answer would be for a job of our guess."""
        schedule = self._schedule
        assert schedule
        if not self._loop_bound or self._seeks_the_end:
            return False
        self._bound = self._loop_bound.steps_left(self.tap.steps, self._steps_per_epoch)
        pace = schedule.pace(self._steps_per_epoch)
        if self.spec.job_steps or self._bound or (pace and schedule.stated_steps(pace)):
            return False
        self._seeks_the_end = True
        self._deadline = time.thread_time() + SECONDS_TO_FIND_THE_END
        return True

    def _end_if_late(self) -> None:
        """End the survey in mid-step: what follows the loop, such as sampling, may take long."""
        is_late = time.thread_time() > self._deadline + FAST_FORWARD_SECONDS[0]
        if is_late and not self._framework:
            self._deadline = -math.inf
            if self._has_seen_enough():
                self._end()

    @property
    def _first_peak(self) -> float:
        assert self._schedule
        peaks = self._schedule.peaks[min(self._optimizers)]
        return peaks[self._built[0]] or max(peaks)

    @property
    def _built(self) -> tuple[int, float]:
        """The first optimizer's entry in `_built_rates`."""
        return self._built_rates.get(min(self._optimizers), (0, 0.0))

    def _end(self) -> None:
        self._sum_up(has_ended=False)
        self.deliver()
        self.channel.stop()

    def wind_up(self, error: BaseException | None) -> None:
        """Sum up a script that has ended first. An error may only be due to fast-forwarding."""
        if self._fast_forward or (self._schedule and error is None):
            self._sum_up(has_ended=error is None)
        else:
            super().wind_up(error)

    def _sum_up(self, *, has_ended: bool) -> None:
        schedule = self._schedule
        optimizers = list(self._optimizers.values())
        first = optimizers[0]
        assert schedule
        pace = None if has_ended else schedule.pace(self._steps_per_epoch)
        own_steps, source = self._length(pace, has_ended=has_ended)
        job_steps = self.spec.job_steps or own_steps
        if pace and job_steps:
            last_step = min(job_steps, own_steps) if self._framework and own_steps else job_steps
            schedule.play(last_step, pace)
        lr = self._built[1] or self._first_peak
        is_named = self._bound is not None and source.endswith(f"`{self._bound[1]}`")
        if not lr > 0:
            self.cannot_attach(f"{type(first).__name__} has no learning rate to scale")
        weight = weights_of(first)[0]
        is_gpu = weight.device.type == "cuda"
        device = torch.cuda.get_device_name(weight.device) if is_gpu else weight.device.type
        self.result.survey = Survey(
            lr=lr,
            warmup_steps=schedule.warmup_steps,
            peaks=schedule.peaks,
            peak_ratio=self._first_peak / lr or 1.0,
            precision=self._precision(),
            schedule=self._with_stages(schedule.report(job_steps, self._tested_steps)),
            job_steps=own_steps,
            length_source=source,
            length_is_named=is_named and not self.spec.job_steps,
            steps_per_epoch=self._steps_per_epoch,
            optimizers=optimizer_report(
                optimizers, options_of(optimizers), self.tap.steerer.overrides
            ),
            normalised=is_normalised(self.model),
            pretrained=self._is_pretrained,
            shrinkage=shrinkage_of(first),
            environment={"device": device, "torch": str(torch.__version__)},
            evaluates=bool(self._framework and self._framework.evaluates),
            evaluation_steps=0.0 if self._framework else self._evaluation_steps(),
            longest_wait=0 if self._framework else self.tap.steps,
            idle_passes=min(self._idle, default=(0, 0.0))[0],
            step_seconds=self.step_seconds,
            start_seconds=max(0.0, self.start_seconds - self.step_seconds),
            steps=self.result.steps or self.tap.steps,
            parameters=parameter_count(self.parameters.values()),
        )

    def _with_stages(self, report: ScheduleReport) -> ScheduleReport:
        """Report a later stage's higher rate as a rise that no trial reaches."""
        assert self._schedule
        peaks = self._schedule.peaks
        tested = self._tested_steps or 0
        first = max(_harshness(each, peaks[number]) for number, each in self._optimizers.items())
        for step, highest in self._stages.values():
            if step > max(tested, MOST_STEPS) and highest > first * report.untested_rise > 0:
                report = replace(report, peak_step=step, untested_rise=highest / first)
        return report

    def _length(self, pace: tuple[int, int] | None, *, has_ended: bool) -> tuple[int | None, str]:
        assert self._schedule
        if self._framework:
            return self._stated_steps, self._framework.name
        if has_ended:
            return self.tap.steps, "its loop"
        if pace and (steps := self._schedule.stated_steps(pace)):
            return steps, "its scheduler"
        return (self._bound[0], f"its `{self._bound[1]}`") if self._bound else (None, "")

    def _evaluation_steps(self) -> float:
        costs = [cost for _, cost in self._idle]
        if self._fast_forward:
            costs.append(self._fast_forward.end_step()[1])  # one may have followed the last step
        return max(costs, default=0.0) - min(costs[:-1], default=0.0)

    def _precision(self) -> str:
        trained = [
            each for optimizer in self._optimizers.values() for each in weights_of(optimizer)
        ]
        if half := _HALVES.get(max(trained, key=Tensor.numel).dtype):
            return f"{half}-true"
        halves = [_HALVES[each] for each in self._autocast_types if each in _HALVES]
        return f"{max(halves)}-mixed" if halves else "fp32"


def _harshness(optimizer: Optimizer, rates: list[float]) -> float:
    """The highest rate, as a share of the usual limit of that kind of optimizer."""
    return max(rates, default=0.0) / usual_limit(type(optimizer).__name__)


def _built_rate(optimizer: Optimizer) -> tuple[int, float]:
    """The group and rate of its `lr` argument, unless every group has a rate of its own."""
    rates = [rate_of(group) for group in optimizer.param_groups]
    given = float(optimizer.defaults.get("lr") or 0)
    rate = given if given in rates else next(filter(None, rates), rates[0])
    return rates.index(rate), rate
