"""What a survey and a trial share: finding the model, and ending however the script does."""

import os
import time
from contextlib import ExitStack
from functools import cached_property

from torch import Tensor, nn

from stabsearch.core.attachment import refusal
from stabsearch.core.trial import Outcome, TrialSpec
from stabsearch.instrument.discovery import Modules, as_one
from stabsearch.instrument.failures import failure_of
from stabsearch.instrument.tap import NO_OPTIMIZER, Listener, Tap
from stabsearch.instrument.watcher import named_parameters
from stabsearch.runners.attached.order import Report


class Channel:
    """The way back to the worker."""

    def begin(self) -> None:
        """This process is one that trains."""

    def seconds_without_imports(self) -> float:
        """Since the script began."""
        return 0.0

    def on_step(self, step: int) -> None: ...

    def mark(self, mark: bytes) -> None: ...

    def deliver(self, report: Report) -> None: ...

    def stop(self) -> None:
        """End the run. It does not return."""
        raise NotImplementedError


class Run(Listener):
    def __init__(self, tap: Tap, spec: TrialSpec, channel: Channel) -> None:
        self.tap = tap
        self.spec = spec
        self.channel = channel
        self.report = Report()
        self.result = self.report.result
        self.durations: list[float] = []
        self.start_seconds = 0.0
        self._trainer: int | None = None
        self._is_delivered = False
        self.has_run_backward = False
        self._step_began = 0.0
        self._knows_model = False
        # What the run has patched or hooked.
        self.changes = ExitStack()
        tap.listener = self

    def close(self) -> None:
        self.changes.close()

    @cached_property
    def modules(self) -> Modules:
        return Modules()

    @cached_property
    def model(self) -> nn.Module:
        return as_one(self.modules.trained_by(self.tap.optimizers))

    def adopt_model(self, model: nn.Module) -> None:
        """It then need not be searched for."""
        self.model = model
        self._knows_model = True

    @property
    def parameters(self) -> dict[str, Tensor]:
        return named_parameters([self.model], self.tap.optimizers)

    def optimizer_built(self) -> None:
        if self._trainer != os.getpid():
            self._trainer = os.getpid()
            self.channel.begin()
        self._step_began = time.perf_counter()

    def after_backward(self) -> None:
        if not self.has_run_backward:
            self.has_run_backward = True
            self.start_seconds = self.channel.seconds_without_imports()
            self._trainer = self._trainer or os.getpid()
            if self._knows_model:
                return
            vars(self).pop("model", None)  # gradients may show more of it
            if self.modules.has_deepspeed:
                self.cannot_attach("it uses DeepSpeed, which scales the loss and steps by itself")

    def time_step(self) -> None:
        now = time.perf_counter()
        self.durations.append(now - self._step_began)
        self._step_began = now
        self.channel.on_step(self.tap.steps)

    def cannot_attach(self, reason: str) -> None:
        self.report.refusal = refusal(reason)
        self.deliver()
        self.channel.stop()

    def deliver(self) -> None:
        if not self._is_delivered:
            self._is_delivered = True
            self.channel.deliver(self.report)

    def exited(self, error: BaseException | None) -> None:
        """The script has ended first, with this error or with none."""
        if self._is_delivered or self._trainer != os.getpid():
            return
        self.report.has_exited = True
        if self.has_run_backward and not (self.tap.steps or self.tap.losses or error):
            self.report.refusal = refusal(NO_OPTIMIZER)
        else:
            self.wind_up(error)
        self.deliver()

    def wind_up(self, error: BaseException | None) -> None:
        """Complete the result of a script that has ended first."""
        if error is None:
            return
        failure = failure_of(error)
        result = self.result
        result.detail = failure.detail
        result.message = failure.message
        result.steps = self.tap.steps + 1
        if failure.refused_nan:
            result.outcome = Outcome.NONFINITE
            result.phase = "forward"
        elif failure.out_of_memory:
            result.outcome = Outcome.OOM
        else:
            result.outcome = Outcome.ERROR
            result.where = failure.where
            result.phase = failure.phase
            result.crashed = self.tap.steps > 0
