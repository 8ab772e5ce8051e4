"""Replay a trial in the one training loop, with an experiment's changes and instruments."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.core.worker_reports import BadBatch, Origin, Remainder, Replay
from stabsearch.diagnosis.worker.ablation import ablate_layers
from stabsearch.diagnosis.worker.auditor import Auditor
from stabsearch.diagnosis.worker.bad_batch import bad_batch
from stabsearch.diagnosis.worker.indices import users_indices
from stabsearch.diagnosis.worker.own_loop import replay_own_loop
from stabsearch.diagnosis.worker.scanner import Scanner
from stabsearch.diagnosis.worker.shrink import BatchTester
from stabsearch.instrument import ranks
from stabsearch.instrument.features import Features
from stabsearch.instrument.peaks import Peaks, is_replay_sample
from stabsearch.instrument.replays import replay_of
from stabsearch.instrument.tracer import Tracer
from stabsearch.runners.factory.assembly import Assembly
from stabsearch.runners.factory.data import MicroBatch, fetch, is_map_style
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.loop import Observer, OnStep, run_trial
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.stepper import Stepper


def replay(factory: Factory, spec: TrialSpec, device: torch.device, on_step: OnStep) -> TrialResult:
    experiment = spec.experiment or Experiment()

    def observe() -> Observer:
        if experiment.scan:
            return Scanner(experiment.scan, on_step)
        if experiment.audit_for:
            return Auditor(factory, experiment.audit_for, on_step)
        return _Replayer(experiment, on_step)

    return run_trial(factory, spec, torch.device(experiment.device or device), on_step, observe)


class _Replayer(Observer):
    def __init__(self, experiment: Experiment, on_step: OnStep) -> None:
        self._experiment = experiment
        self._on_step = on_step
        self._report = Replay()
        self._features = Features()
        self._traced: tuple[int, Tracer, BatchTester] | None = None
        self._peaks: tuple[int, Peaks] | None = None
        self._batches: list[list[MicroBatch]] = []

    def assembled(self, assembly: Assembly) -> None:
        data = assembly.workload.data
        self._report = replay_of(assembly.optimizers, assembly.parameters)
        self._report.data_size = len(data) if is_map_style(data) else None

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        experiment = self._experiment
        workload = assembly.workload
        spec = assembly.spec
        if experiment.without_samples:
            workload = replace(
                workload, data=_without(workload.data, set(experiment.without_samples))
            )
        self._data = workload.data
        steps = assembly.steps(workload, experiment.order_seed or spec.seed)
        if experiment.first_batch:
            steps = itertools.chain([[fetch(workload, experiment.first_batch)]], steps)
        full = 0
        for micro_batches in steps:
            count = sum(each.size for each in micro_batches)
            full = max(full, count)
            if not (experiment.drop_last and count < full):
                self._batches = [*self._batches[-1:], micro_batches]
                drawn = (at for each in micro_batches for at in each.samples or ())
                self._report.samples_seen.update(users_indices(workload.data, drawn))
                yield micro_batches

    def run_own_loop(self, loop: OwnLoop, result: TrialResult) -> None:
        replay_own_loop(loop, self._experiment, result)

    def around(self, step: int, stepper: Stepper) -> AbstractContextManager[Any]:
        self._keep_peaks()
        assembly = stepper.assembly
        wanted = self._experiment.trace_step
        if wanted and abs(step - wanted) <= self._experiment.trace_around:
            return self._tracing(step, stepper)
        if self._experiment.peaks and is_replay_sample(assembly.spec, step):
            self._peaks = step, Peaks(assembly.workload.model)
            return self._peaks[1].watching()
        if self._experiment.ablate_layers and step == 1:
            return self._features.watching(assembly.workload.model, self._batches[-1][0].size)
        return nullcontext()

    @contextmanager
    def _tracing(self, step: int, stepper: Stepper) -> Iterator[None]:
        tracer = Tracer(stepper.assembly.workload.model, stepper.assembly.parameters)
        tester = BatchTester(stepper, lambda: self._on_step(step))
        self._traced = step, tracer, tester
        with tracer.following(*(each.batch for each in self._batches[-1])):
            yield
        stepper.checks.check_weights()  # now, while this step's trace is at hand

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        result.replay = report = self._report
        if self._traced and self._traced[0] == result.steps:
            self._follow_up(stepper, result, *self._traced[1:])
        self._keep_peaks()
        report.samples_seen.update(*ranks.gather(report.samples_seen))
        has_weights = result.outcome.survived or result.outcome is Outcome.COLLAPSED
        if self._experiment.ablate_layers and has_weights:
            ablate_layers(stepper, self._features, result)

    def _follow_up(
        self, stepper: Stepper, result: TrialResult, tracer: Tracer, tester: BatchTester
    ) -> None:
        report = self._report
        if result.outcome.failed:
            # Its own first, which is all that there is if the other ranks no longer answer.
            report.origin = tracer.origin_of(stepper.checks.culprit)
            report.rank = result.rank
        report.swallowed = ranks.first(tracer.swallowed())[0]
        if not result.outcome.failed:
            return
        is_suspect = report.origin != Origin() and result.rank in (None, ranks.rank())
        origin, rank = ranks.first(report.origin if is_suspect else None)
        report.origin = origin or Origin()
        if result.phase == "update":  # the gradients were the same on all ranks by then
            return
        report.rank = rank if origin else result.rank
        for leader in range(ranks.world_size()) if report.rank is None else [report.rank]:
            found = tester.led_by(leader, lambda: self._examine_batch(stepper.assembly, tester))
            if isinstance(found, Remainder):
                report.remainder = found
            elif found:
                report.batch = found
            if found:
                return

    def _keep_peaks(self) -> None:
        if self._peaks:
            step, peaks = self._peaks
            self._peaks = None
            peaks.record_in_replay(step, self._report)

    def _examine_batch(
        self, assembly: Assembly, tester: BatchTester
    ) -> Remainder | BadBatch | None:
        """Find whether the batch is to blame, or its size. If neither is, the weights are."""
        report = self._report
        batch_size = assembly.spec.settings.cell.batch_size
        bad = next((each for each in self._batches[-1] if tester.fails(each)), None)
        if bad is None:
            return None
        others = [self._batches[0][0]] if len(self._batches) > 1 else []
        others += [step[0] for step in itertools.islice(tester.steps(1), 3)]
        sound = next((each for each in others if tester.fails(each) is False), None)
        if sound and tester.fails_for_its_size(bad, sound):
            return Remainder(bad.size, batch_size, report.data_size, report.origin)
        if (rows := tester.bad_rows(bad)) is not None or sound:
            return bad_batch(self._data, bad, rows)
        return None


def _without(data: Any, samples: set[int]) -> Any:
    """Put another sample in place of each, so that every other batch stays as it was."""
    if not is_map_style(data):
        return _Skipping(data, samples)
    named = users_indices(data, range(len(data)))
    sound = [position for position, index in enumerate(named) if index not in samples]
    if not sound:
        return data
    spares = itertools.cycle(sound)
    indices = [next(spares) if index in samples else at for at, index in enumerate(named)]
    return torch.utils.data.Subset(data, indices)


class _Skipping:
    def __init__(self, data: Any, samples: set[int]) -> None:
        self._data = data
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        return (item for index, item in enumerate(self._data) if index not in self._samples)
