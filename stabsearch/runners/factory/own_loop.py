"""Run a framework's own loop in this process, under the instrument."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from typing import Any, TypeVar

import torch

from stabsearch.core.attachment import Steering
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.instrument import patches, ranks
from stabsearch.instrument.failures import failure_of
from stabsearch.instrument.tap import Tap
from stabsearch.runners.attached.order import Report
from stabsearch.runners.attached.run import Channel, Run
from stabsearch.runners.factory.fallbacks import Fallbacks
from stabsearch.runners.factory.placement import placement_for
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.workload import FrameworkWorkload

AnyRun = TypeVar("AnyRun", bound=Run)


class _Ended(BaseException):
    """No Exception, so that the framework does not take it for a failure to recover from."""


class _InProcess(Channel):
    def __init__(self, on_step: Callable[[int], None]) -> None:
        self._on_step = on_step

    def on_step(self, step: int) -> None:
        self._on_step(step)

    def deliver(self, report: Report) -> None:
        if report.refusal:
            raise StabsearchError(report.refusal)

    def stop(self) -> None:
        raise _Ended


class OwnLoop:
    """One run of a `FrameworkWorkload`."""

    def __init__(
        self,
        workload: FrameworkWorkload,
        spec: TrialSpec,
        device: torch.device,
        fallbacks: Fallbacks,
        on_step: Callable[[int], None] = lambda step: None,
    ) -> None:
        self.workload = workload
        self.spec = spec
        self.on_step = on_step
        self.fallbacks = fallbacks
        self.precision = Precision(spec.settings.cell.precision, device)
        is_own = self.precision.name == workload.loop.precision
        self.placement = placement_for(workload.model, self.precision, fallbacks, casts=not is_own)

    @contextmanager
    def placed(self) -> Iterator[None]:
        """Place the model. On a CPU only fp16, which frameworks refuse, follows CUDA's rules."""
        model = self.workload.model
        name = self.precision.name
        with (
            self.precision.applied(emulates_cuda=name.startswith("fp16")),
            self.placement.model(model, list(model.parameters())),
        ):
            yield

    @contextmanager
    def tapped(self) -> Iterator[Tap]:
        cell = self.spec.settings.cell
        options = dict(cell.optimizer)
        cures = dict(cell.cures)
        tap = Tap(Steering(max_grad_norm=cell.max_grad_norm, options=options, cures=cures))
        tap.model = self.workload.model
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)` has been overridden")
        patches.activate(tap)
        try:
            yield tap
        finally:
            patches.activate(None)
            tap.close()

    def run(self, kind: Callable[[Tap, TrialSpec, Channel], AnyRun], result: TrialResult) -> AnyRun:
        """Train as far as that kind of run goes, and put what it found in `result`."""
        began = time.perf_counter()
        with self.tapped() as tap, ExitStack() as stack:
            run = kind(tap, self.spec, _InProcess(self.on_step))
            stack.callback(run.close)
            try:
                with suppress(_Ended), ranks.together():
                    self.workload.loop.fit(tap, self.spec, is_trial=True)
                    run.exited(None)
                    run.result.ended_early = run.report.has_exited
                    # By a callback, or for want of data.
                    run.result.stopped_early = run.report.has_exited
            except (Exception, SystemExit) as error:
                failure = failure_of(error)
                cannot_run = not (tap.steps or failure.refused_nan)
                if cannot_run or failure.is_refusal or failure.cuda_error:
                    raise
                run.exited(error)
        if tap.steps and not run.has_run_backward:
            raise StabsearchError("The loop took its steps with no backward pass. Return the loss.")
        found: Any = run.result
        for field in fields(found):
            if field.name not in ("device", "warnings"):
                setattr(result, field.name, getattr(found, field.name))
        if result.held_out_losses and self.spec.validation:
            result.extra_steps += self.spec.validation[0] / 3
        training = result.steps * (result.step_seconds or 0.0)
        result.startup_seconds = max(0.0, time.perf_counter() - began - training)
        return run
