"""What a survey and a trial share: finding the model, and ending however the script does."""

import os
import time
from contextlib import ExitStack
from functools import cached_property
from statistics import median

from torch import Tensor, nn

from stabsearch.core.attachment import refusal
from stabsearch.core.trial import TrialSpec
from stabsearch.instrument.discovery import Modules, as_one
from stabsearch.instrument.endings import blame_training, note_error
from stabsearch.instrument.failures import failure_of
from stabsearch.instrument.tap import NO_OPTIMIZER, Listener, Tap
from stabsearch.instrument.watcher import named_parameters
from stabsearch.runners.attached.order import Report


class Channel:
    """The way back to the worker."""

    def begin(self) -> None:
        """Announce that this process is one that trains."""

    def seconds_without_imports(self) -> float:
        """The time since the script began, less its imports."""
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
        self._training_pid: int | None = None
        self._is_delivered = False
        self.has_run_backward = False
        self._step_began = 0.0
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
        if self.tap.model is not None:
            return self.tap.model
        return as_one(self.modules.trained_by(self.tap.optimizers))

    @property
    def parameters(self) -> dict[str, Tensor]:
        return named_parameters([self.model], self.tap.optimizers)

    @property
    def step_seconds(self) -> float:
        """The median step's time. The first also sets things up, so it counts only if alone."""
        return median(self.durations[1:] or self.durations)

    def optimizer_built(self) -> None:
        if self._training_pid != os.getpid():
            self._training_pid = os.getpid()
            self.channel.begin()
        self._step_began = time.perf_counter()

    def after_backward(self) -> None:
        if not self.has_run_backward:
            self.has_run_backward = True
            self.start_seconds = self.channel.seconds_without_imports()
            self._training_pid = self._training_pid or os.getpid()
            if self.tap.model is not None:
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
        """Report on a script that has ended first, with this error or with none."""
        if self._is_delivered or self._training_pid != os.getpid():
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
        self.result.steps = self.tap.steps + 1
        note_error(self.result, failure)
        blame_training(self.result, failure, has_trained=self.tap.steps > 0)
