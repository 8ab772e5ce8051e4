"""Replay a trial in the one training loop, with an experiment's changes and instruments."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.diagnosis.worker.scanner import Scanner
from stabsearch.diagnosis.worker.shrink import BatchTester, describe_rows
from stabsearch.diagnosis.worker.tracer import Tracer
from stabsearch.training.assembly import Assembly
from stabsearch.training.data import MicroBatch, fetch, is_map_style, steps_of
from stabsearch.training.factory import Factory
from stabsearch.training.loop import Observer, OnStep, run_trial
from stabsearch.training.peaks import Peaks
from stabsearch.training.stepper import Stepper

PEAK_SAMPLES = 25


def replay(factory: Factory, spec: TrialSpec, device: torch.device, on_step: OnStep) -> TrialResult:
    experiment = spec.experiment or Experiment()
    observer = Scanner(experiment.survey, on_step) if experiment.survey else _Replay(experiment)
    return run_trial(factory, spec, torch.device(experiment.device or device), on_step, observer)


class _Replay(Observer):
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._findings: dict[str, Any] = {"peaks": []}
        self._tracer: Tracer | None = None
        self._tester: BatchTester | None = None
        self._peaks: tuple[int, Peaks] | None = None
        self._batches: list[list[MicroBatch]] = []
        self._seen: set[int] = set()

    def assembled(self, assembly: Assembly, stack: ExitStack) -> None:
        data, experiment = assembly.workload.data, self._experiment
        sizes = {
            name: float(weight.detach().abs().max())
            for name, weight in assembly.parameters.items()
            if not torch.nn.parameter.is_lazy(weight) and weight.numel()
        }
        self._findings.update(
            carries_state=any(optimizer.state for optimizer in assembly.optimizers),
            data_size=len(data) if is_map_style(data) else None,
            largest_weight=max(sizes.items(), key=lambda item: item[1], default=None),
            eps=assembly.optimizers[0].param_groups[0].get("eps"),
        )
        for optimizer in assembly.optimizers:
            if experiment.fresh_optimizer:
                optimizer.state.clear()
            for group in optimizer.param_groups:
                if experiment.eps and isinstance(group.get("eps"), float):
                    group["eps"] = experiment.eps

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        experiment, workload, spec = self._experiment, assembly.workload, assembly.spec
        size = spec.settings.cell.batch_size
        if experiment.without_samples:
            workload = replace(
                workload, data=_without(workload.data, set(experiment.without_samples))
            )
        steps = steps_of(workload, size, experiment.order_seed or spec.seed)
        if experiment.first_batch:
            steps = itertools.chain([[fetch(workload, experiment.first_batch)]], steps)
        full = 0
        for number, micro_batches in enumerate(steps, 1):
            count = sum(each.size for each in micro_batches)
            full = max(full, count)
            if number != experiment.without_step and not (experiment.drop_last and count < full):
                self._batches = [*self._batches[-1:], micro_batches]
                self._seen.update(index for each in micro_batches for index in each.samples or ())
                yield micro_batches

    def around(self, step: int, stepper: Stepper) -> AbstractContextManager[Any]:
        self._keep_peaks()
        assembly = stepper.assembly
        if step == self._experiment.trace_step:
            self._tracer, self._tester = Tracer(assembly), BatchTester(stepper)
            return self._tracer.following([each.batch for each in self._batches[-1]])
        every = max(1, assembly.spec.steps // PEAK_SAMPLES)
        if self._experiment.peaks and (step in (1, assembly.spec.steps) or step % every == 0):
            self._peaks = step, Peaks(assembly.workload.model)
            return self._peaks[1].watching()
        return nullcontext()

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        self._keep_peaks()
        result.findings.update(self._findings, samples_seen=sorted(self._seen))
        traced = result.steps == self._experiment.trace_step and result.outcome.failed
        if not (traced and self._tracer and self._tester):
            return
        origin = self._tracer.origin_of(stepper.culprit)
        if origin:
            result.findings["origin"] = asdict(origin)
            if origin.phase == "input" and origin.name:  # the tracer saw a list of micro-batches
                result.findings["origin"]["name"] = "batch" + origin.name.partition("]")[2]
        if result.phase != "update":
            result.findings.update(self._examine_batch(stepper, self._tester))
            result.findings["extra_steps"] = self._tester.passes

    def _keep_peaks(self) -> None:
        if self._peaks:
            step, peaks = self._peaks
            self._findings["peaks"].append({"step": step, **peaks.largest()})
            self._findings["activations"] = peaks.activations()
            self._peaks = None

    def _examine_batch(self, stepper: Stepper, tester: BatchTester) -> dict[str, Any]:
        """Whether the batch is to blame, or its size, or else the weights."""
        assembly, current = stepper.assembly, self._batches[-1]
        bad = next((each for each in current if tester.fails(each)), None)
        if bad is None:
            return {}
        others = [self._batches[0][0]] if len(self._batches) > 1 else []
        upcoming = steps_of(assembly.workload, assembly.spec.settings.cell.batch_size, 1)
        others += [step[0] for step in itertools.islice(upcoming, 3)]
        sound = next((each for each in others if tester.fails(each) is False), None)
        if sound and bad.size < sound.size and tester.fails(tester.subset(sound, range(bad.size))):
            return {"short_batch": bad.size}
        rows = tester.bad_rows(bad)
        if rows is None and sound is None:
            return {}
        return describe_rows(assembly.workload.data, bad, rows)


def _without(data: Any, samples: set[int]) -> Any:
    """Another sample stands in for each, so that every other batch stays as it was."""
    if not is_map_style(data):
        return _Skipping(data, samples)
    if len(samples) >= len(data):
        return data
    spares = (index for index in itertools.cycle(range(len(data))) if index not in samples)
    indices = [next(spares) if index in samples else index for index in range(len(data))]
    return torch.utils.data.Subset(data, indices)


class _Skipping:
    def __init__(self, data: Any, samples: set[int]) -> None:
        self._data, self._samples = data, samples

    def __iter__(self) -> Iterator[Any]:
        return (item for index, item in enumerate(self._data) if index not in self._samples)
