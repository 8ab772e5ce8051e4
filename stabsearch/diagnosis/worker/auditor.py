"""Watch a few steps for what would spoil a job without breaking it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.core.worker_reports import Audit, ScheduleReport
from stabsearch.instrument import ranks
from stabsearch.instrument.head import Head
from stabsearch.instrument.schedule import MAX_SCHEDULE_STEPS, describe_schedule
from stabsearch.instrument.sources import first_line
from stabsearch.instrument.targets import TargetWatcher
from stabsearch.instrument.tracer import Tracer
from stabsearch.instrument.weights import WeightWatcher
from stabsearch.runners.attached.survey import SurveyRun
from stabsearch.runners.attached.trial import TrialRun
from stabsearch.runners.factory import tf32
from stabsearch.runners.factory.assembly import Assembly, call_factory
from stabsearch.runners.factory.data import MicroBatch
from stabsearch.runners.factory.fallbacks import fallbacks_for
from stabsearch.runners.factory.fixed_batches import losses_of
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.loop import Observer, OnStep, Sequel
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.stepper import Stepper
from stabsearch.runners.factory.workload import FrameworkWorkload


class Auditor(Observer):
    def __init__(self, factory: Factory, tested_steps: int, on_step: OnStep) -> None:
        self._factory = factory
        self._sequel: Sequel | None = None
        self._tested_steps = tested_steps
        self._on_step = on_step
        self._audit = Audit()
        self._targets = TargetWatcher()
        self._rates: list[list[float]] = []

    def assembled(self, assembly: Assembly) -> None:
        self._weights = WeightWatcher(assembly.workload.model, assembly.optimizers)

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
        tracer = Tracer(assembly.workload.model, assembly.parameters)
        head = Head(assembly.workload.model)
        tracing = tracer.following(*(each.batch for each in self._batches))
        with (
            tracing if assembly.precision.half is torch.float16 else nullcontext(),
            head.recording(self._batches[-1].size),
        ):
            yield
        self._audit.swallowed = ranks.first(tracer.swallowed())[0]
        self._audit.output = head.sample()

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        result.audit = audit = self._audit
        audit.bad_target = ranks.first(self._targets.found)[0]
        audit.squashed_twice = self._targets.squashed_twice
        if result.outcome.survived:
            audit.weights = self._weights.report(lambda: losses_of(stepper, self._batches[:1])[0])
            audit.schedule = self._play(stepper.assembly)

    def run_own_loop(self, loop: OwnLoop, result: TrialResult) -> None:
        loop.run(TrialRun, result)
        if result.outcome.survived and result.audit:
            self._sequel = partial(
                _read_schedule,
                self._factory,
                loop.spec,
                loop.precision.device,
                result,
                self._on_step,
            )

    def sequel(self) -> Sequel | None:
        return self._sequel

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
        report = describe_schedule(extremes, assembly.spec.job_steps, self._tested_steps)
        groups = [group for each in assembly.optimizers for group in each.param_groups]
        return replace(report, built_rate=max(float(g.get("initial_lr", 0.0)) for g in groups))


def _read_schedule(
    factory: Factory, spec: TrialSpec, device: torch.device, result: TrialResult, on_step: OnStep
) -> None:
    """Read a framework's schedule as a script's is read, in a run of its own."""
    surveyed = TrialResult()
    with tf32.flags_restored():
        workload = call_factory(factory, spec, device)
        assert isinstance(workload, FrameworkWorkload) and result.audit
        loop = OwnLoop(workload, spec, device, fallbacks_for(factory, spec.settings.cell), on_step)
        with loop.placed():
            loop.run(SurveyRun, surveyed)
    if surveyed.survey:
        result.audit.schedule = surveyed.survey.schedule
        result.extra_steps += surveyed.survey.steps
