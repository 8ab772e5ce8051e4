"""Watch a few steps for what would spoil a job without breaking it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import Audit, ScheduleReport
from stabsearch.diagnosis.worker.targets import TargetWatcher
from stabsearch.diagnosis.worker.tracer import Tracer
from stabsearch.diagnosis.worker.weights import WeightWatcher
from stabsearch.training import ranks
from stabsearch.training.assembly import Assembly
from stabsearch.training.data import MicroBatch
from stabsearch.training.factory import first_line
from stabsearch.training.head import Head
from stabsearch.training.loop import Observer, OnStep
from stabsearch.training.stepper import Stepper

SAMPLED_OUTPUTS = 512
# A scheduler takes some microseconds a step.
MAX_SCHEDULE_STEPS = 2_000_000
# Below this share of its peak, a learning rate is spent.
SPENT_RATE = 9e-4
SHAPE_POINTS = 21
WARM_SHARE = 0.99


class Auditor(Observer):
    def __init__(self, tested_steps: int, on_step: OnStep) -> None:
        self._tested_steps = tested_steps
        self._on_step, self._audit, self._targets = on_step, Audit(), TargetWatcher()
        self._rates: list[list[float]] = []

    def assembled(self, assembly: Assembly) -> None:
        self._weights = WeightWatcher(assembly)

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        for self._batches in super().steps(assembly):
            self._rates.append(assembly.schedule.rates)
            yield self._batches

    @contextmanager
    def around(self, step: int, stepper: Stepper) -> Iterator[None]:
        with self._weights.watching(), self._targets, ExitStack() as stack:
            # Later steps differ from fp32's anyway, since a loss scale skips updates.
            if step == 1:
                stack.enter_context(self._watching_overflow(stepper.assembly))
            yield

    @contextmanager
    def _watching_overflow(self, assembly: Assembly) -> Iterator[None]:
        tracer, head = Tracer(assembly), Head(assembly.workload.model)
        tracing = tracer.following(*(each.batch for each in self._batches))
        with (
            tracing if assembly.precision.half is torch.float16 else nullcontext(),
            head.recording(self._batches[-1].size),
        ):
            yield
        self._audit.swallowed = ranks.first(tracer.swallowed())[0]
        if head.output is not None:
            values = head.output.flatten().float()
            self._audit.output = values[:: len(values) // SAMPLED_OUTPUTS | 1].tolist()

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        result.audit = audit = self._audit
        audit.bad_target = ranks.first(self._targets.found)[0]
        audit.squashed_twice = self._targets.squashed_twice
        if result.outcome.survived:
            audit.weights = self._weights.report(stepper, self._batches[0])
            audit.schedule = self._play(stepper.assembly)

    def _play(self, assembly: Assembly) -> ScheduleReport:
        extremes = [(min(rates), max(rates)) for rates in self._rates]
        try:
            for rates in itertools.islice(assembly.schedule.play(), MAX_SCHEDULE_STEPS):
                extremes.append((min(rates), max(rates)))
                self._on_step(len(self._rates))
        except Exception as error:
            return ScheduleReport(raises_after=len(extremes), error=first_line(error))
        if len(extremes) == len(self._rates):
            return ScheduleReport()
        lowest, highest = np.array(extremes).T
        peak = float(np.nanmax(highest))
        if (negative := np.flatnonzero(~(lowest >= -1e-9 * peak))).size:
            return ScheduleReport(negative_after=_last(lowest[: negative[0]] > 0))
        tested = max(float(highest[: self._tested_steps].max()), 1e-12 * peak)
        rise = peak / tested if tested else 1.0
        warm = int(np.argmax(highest >= WARM_SHARE * peak))
        marks = np.maximum(np.linspace(0, len(highest) - 1, SHAPE_POINTS).astype(int), warm)
        report = ScheduleReport(
            shape=np.round(highest[marks] / peak, 3).tolist() if peak else [1.0],
            peak_step=int(highest.argmax()) + 1,
            untested_rise=rise,
            warm_step=warm + 1,
            peak_rate=peak,
            # Risk rises steeply with the rate, so a step counts by a high power of its own.
            peak_share=float(np.mean((highest[warm:] / peak) ** 4)) if peak else 1.0,
        )
        if len(extremes) < assembly.spec.job_steps:
            return report
        return replace(
            report,
            spent_after=_last(highest > SPENT_RATE * peak),
            level_after=_last(highest != highest[-1]),
            floor=float(highest[-1]) / peak if peak else 0.0,
        )


def _last(holds: np.ndarray) -> int:
    """The last step at which it holds, counted from 1; or 0."""
    return int(np.flatnonzero(holds).max(initial=-1)) + 1
