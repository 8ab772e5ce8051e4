"""What looks inside the steps of an attached run: for a trial, a replay or an audit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stabsearch.core.experiment import Experiment
from stabsearch.core.worker_reports import Audit
from stabsearch.instrument import ranks
from stabsearch.instrument.features import Features
from stabsearch.instrument.head import Head
from stabsearch.instrument.hooks import anything_is_compiled
from stabsearch.instrument.objective import ObjectiveWatcher
from stabsearch.instrument.passes import batch_size_of
from stabsearch.instrument.peaks import Peaks, is_replay_sample, is_trend_step
from stabsearch.instrument.rates import highest_rate
from stabsearch.instrument.replays import replay_of
from stabsearch.instrument.tape import Tape
from stabsearch.instrument.targets import TargetWatcher
from stabsearch.instrument.tracer import Tracer
from stabsearch.instrument.weights import WeightWatcher
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.output import OutputSpread
from stabsearch.runners.attached.run import Run

# The output's spread is read this often, and at the second pace once it looks dead.
SPREAD_EVERY = 32
DEAD_SPREAD_EVERY = 4
# The kind of loss is read in this many steps. Draws are followed in one, once it is known whether
# anything is compiled.
OBJECTIVE_STEPS = 8
FOLLOWED_STEP = 2


class Probe:
    """An ordinary trial's probe. It leaves a compiled model alone, or its numbers would change."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.alarm: Alarm | None = None
        self._output = OutputSpread(is_trained=run.spec.is_rescue)
        self._objective = ObjectiveWatcher()
        self._following = run.changes.enter_context(ExitStack())

    @cached_property
    def head(self) -> Head:
        return Head(self.run.model)

    def before_step(self, step: int) -> None:
        """Follow the model's draws from here: a rollout may precede the first training pass."""
        self._following.close()
        if step == FOLLOWED_STEP and not anything_is_compiled():
            self._following.enter_context(self._objective)
        if 1 < step <= OBJECTIVE_STEPS + 1:
            self.run.result.surrogate_loss = any(ranks.gather(self._objective.is_surrogate))

    def wants(self, step: int) -> bool:
        """Whether `around` is to be entered at the step's first forward pass."""
        is_due = self._reads_spread(step) or is_trend_step(self.run.spec, step)
        return step > 1 and is_due and not anything_is_compiled()

    def _reads_spread(self, step: int) -> bool:
        return step % (DEAD_SPREAD_EVERY if self._output.looks_dead else SPREAD_EVERY) == 2

    @contextmanager
    def around(self, step: int, inputs: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if reads_spread := self._reads_spread(step):
                stack.enter_context(self.head.recording(batch_size_of(inputs)))
            peaks = Peaks(self.run.model) if is_trend_step(self.run.spec, step) else None
            if peaks:
                stack.enter_context(peaks.watching())
            yield
        if peaks:
            peaks.record(step, self.run.result)
        if reads_spread and (spread := self.head.spread()) is not None:
            self.alarm = self._output.see(float(spread))
        self.head.output = None

    def traces(self, step: int) -> bool:
        return False

    def see_loss(self, loss: Tensor) -> None:
        if self.run.tap.steps < OBJECTIVE_STEPS:
            self._objective.see_loss(loss)

    def before_first_update(self) -> None: ...

    def ended(self, culprit: Tensor | None) -> None:
        """Complete the result. `culprit` is the tensor that was not finite, if that ended it."""
        self._following.close()


class ReplayProbe(Probe):
    def __init__(self, run: Run, experiment: Experiment) -> None:
        super().__init__(run)
        self._experiment = experiment
        self._traced: tuple[int, Tracer] | None = None
        self._peaks: list[tuple[int, Peaks]] = []
        self._features = Features()

    def traces(self, step: int) -> bool:
        wanted = self._experiment.trace_step
        return wanted is not None and abs(step - wanted) <= self._experiment.trace_around

    def wants(self, step: int) -> bool:
        looks = self.traces(step) or self._samples(step) or self._reads_features(step)
        return looks or super().wants(step)

    def _reads_features(self, step: int) -> bool:
        is_an_end = step in (1, self.run.spec.steps) or self._output.looks_dead
        return self._experiment.ablate_layers and is_an_end

    def _samples(self, step: int) -> bool:
        return self._experiment.peaks and is_replay_sample(self.run.spec, step)

    @contextmanager
    def around(self, step: int, inputs: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if self.traces(step):
                self._traced = step, Tracer(self.run.model, self.run.parameters)
                stack.enter_context(self._traced[1].following(inputs))
            elif self._samples(step):
                self._peaks.append((step, Peaks(self.run.model)))
                stack.enter_context(self._peaks[-1][1].watching())
            if self._reads_features(step):
                stack.enter_context(self._features.watching(self.run.model, batch_size_of(inputs)))
            if super().wants(step):
                stack.enter_context(super().around(step, inputs))
            yield

    def before_first_update(self) -> None:
        optimizers = self.run.tap.optimizers
        self.run.result.replay = replay_of(optimizers, self.run.parameters)

    def ended(self, culprit: Tensor | None) -> None:
        super().ended(culprit)
        result = self.run.result
        if result.replay is None:
            self.before_first_update()
        assert result.replay
        result.replay.spreads = self._features.report()
        result.replay.last_rate = highest_rate(self.run.tap.optimizers)
        for step, peaks in self._peaks:
            peaks.record_in_replay(step, result.replay)
        if self._traced and self._traced[0] == result.steps:
            tracer = self._traced[1]
            if result.outcome.failed:
                result.replay.origin = tracer.origin_of(culprit)
            result.replay.swallowed = tracer.swallowed()


class AuditProbe(Probe):
    """An audit's probe. It watches weights from step 2, once gradients show the whole model."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._audit = Audit()
        self._targets = TargetWatcher()
        self._tape: Tape | None = None

    @cached_property
    def _weights(self) -> WeightWatcher:
        return WeightWatcher(self.run.model, self.run.tap.optimizers)

    def wants(self, step: int) -> bool:
        return True

    @contextmanager
    def around(self, step: int, inputs: Any) -> Iterator[None]:
        if step == 1:
            with self._watching_overflow(inputs):
                yield
            return
        self._tape = Tape([], batch_size_of(inputs))
        with self._weights.watching(), self._tape.recording(), self._targets:
            yield

    @contextmanager
    def _watching_overflow(self, inputs: Any) -> Iterator[None]:
        tracer = Tracer(self.run.model, self.run.parameters)
        head = Head(self.run.model)
        with ExitStack() as stack:
            if self.run.spec.settings.cell.precision.startswith("fp16"):
                stack.enter_context(tracer.following(inputs))
            stack.enter_context(head.recording(batch_size_of(inputs)))
            yield
        self._audit.swallowed = tracer.swallowed()
        self._audit.output = head.sample()

    def see_loss(self, loss: Tensor) -> None:
        if self._tape:
            self._tape.end_at(loss)

    def ended(self, culprit: Tensor | None) -> None:
        super().ended(culprit)
        result = self.run.result
        own = self.run.spec.own
        audit = self._audit
        result.audit = audit
        audit.bad_target = self._targets.found
        audit.squashed_twice = self._targets.squashed_twice
        if own:
            audit.schedule = replace(own.schedule, built_rate=own.lr)
        if result.outcome.survived and self._tape:
            with torch.no_grad():
                audit.weights = self._weights.report(self._tape.loss)


def probe_for(run: Run) -> Probe:
    experiment = run.spec.experiment
    if experiment is None:
        return Probe(run)
    return AuditProbe(run) if experiment.audit_for else ReplayProbe(run, experiment)
