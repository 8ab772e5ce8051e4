"""Look where short trials do not: all of the data, an epoch's last batch, evaluation mode."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from stabsearch.core.batching import groups_in
from stabsearch.core.experiment import ScanRequest
from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import Origin, Outliers, Remainder, ScanReport
from stabsearch.diagnosis.worker.bad_batch import bad_batch, samples_and_files
from stabsearch.diagnosis.worker.indices import users_indices
from stabsearch.diagnosis.worker.shrink import BatchTester
from stabsearch.instrument import ranks
from stabsearch.instrument.failures import failure_of
from stabsearch.instrument.tensors import named_tensors
from stabsearch.instrument.tracer import Tracer
from stabsearch.runners.factory.data import MicroBatch, collated, fetch, is_map_style, pass_size
from stabsearch.runners.factory.loop import Observer, OnStep
from stabsearch.runners.factory.stepper import Stepper
from stabsearch.runners.factory.workload import Workload

# A sample is extreme when its largest value is this many times that of a typical sample.
EXTREME = 1e3
# The model is run on any batch with a value beyond this, or with a NaN.
HUGE = 1e15
MAX_SUSPECT_BATCHES = 24
MAX_LISTED = 100


class Scanner(Observer):
    """Runs before any training: a trial of no steps, which does its work when it ends."""

    def __init__(self, request: ScanRequest, on_step: OnStep) -> None:
        self._request = request
        self._on_step = on_step

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        if result.failed:
            return
        self._stepper = stepper
        self._tester = BatchTester(stepper, lambda: self._on_step(1))
        given = stepper.assembly.workload
        self._workload = _with_samples(given)
        self._size = pass_size(given, stepper.assembly.spec.settings.cell.batch_size)
        # Any rank may draw any sample of a data set, but ready batches are each rank's own.
        is_split = isinstance(getattr(given.batches, "sampler", None), DistributedSampler)
        self._parts = 1 if given.data is not None or is_split else ranks.world_size()
        reports = [self._tester.led_by(rank, self._scan_part) for rank in range(self._parts)]
        result.scan = _merged([report for report in reports if report], self._parts)

    def _scan_part(self) -> ScanReport | None:
        early = list(itertools.islice(self._in_order(), 4))
        sound = next((each for each in early if self._tester.fails(each) is False), None)
        if sound is None:
            # With no sound batch to compare with, the trials will show what is wrong.
            self._tester.culprit(early[0])  # but an error may be one that a fallback cures
            return None
        self._sound = sound
        self._bad_positions: list[int] = []
        report = self._scan()
        report.remainders = list(filter(None, map(self._remainder, self._request.batch_sizes)))
        report.origin_in_evaluation = self._evaluate(sound)
        return report

    def _in_order(self) -> Iterator[MicroBatch]:
        workload = self._workload
        size = self._size
        if workload.data is None:
            steps = self._tester.steps(0)
            count = len(workload.batches) if hasattr(workload.batches, "__len__") else None  # type: ignore[arg-type]
            for step in itertools.islice(steps, count or self._request.max_batches):
                yield from step
        elif is_map_style(workload.data):
            total = len(workload.data)
            for start in range(0, total, size):
                # The last batch reaches back, so that its size is not what is tested.
                yield fetch(
                    workload, range(max(0, min(start, total - size)), min(total, start + size))
                )
        else:
            stream = enumerate(workload.data)
            for _ in range(self._request.max_batches):
                if not (pairs := list(itertools.islice(stream, size))):
                    return
                yield collated(workload, [item for _, item in pairs], [index for index, _ in pairs])

    def _scan(self) -> ScanReport:
        request = self._request
        data = self._workload.data
        report = ScanReport()
        seconds = (request.seconds or math.inf) / self._parts
        deadline = time.monotonic() + seconds
        forward_seconds = 0.0
        peaks: dict[str, list[tuple[Any, Any]]] = {}
        suspects = faults = 0
        for number, micro_batch in enumerate(self._in_order(), 1):
            self._tester.keep_alive()
            largest = _largest_by_sample(micro_batch)
            for name, values in largest.items():
                peaks.setdefault(name, []).append((micro_batch.samples, values))
            report.scanned += micro_batch.size
            odd = any(not values.max() <= HUGE for values in largest.values())
            # Running the model may take half of the time; reading alone is quicker.
            routine = request.max_forward is None or (
                number <= request.max_forward / self._parts and forward_seconds < seconds / 2
            )
            if routine or (odd and suspects < MAX_SUSPECT_BATCHES):
                began = time.monotonic()
                suspects += not routine
                report.forwarded += micro_batch.size
                if faults < MAX_SUSPECT_BATCHES and self._is_to_blame(micro_batch):
                    faults += 1
                    self._blame(micro_batch, report)
                forward_seconds += time.monotonic() - began
            if time.monotonic() > deadline:
                break
        else:
            report.total = report.scanned if number < request.max_batches else None
        if is_map_style(data):
            report.total = len(data)
            report.scanned = min(report.scanned, report.total)
            report.forwarded = min(report.forwarded, report.total)
        report.outliers = _outliers(self._workload, peaks)
        return report

    def _is_to_blame(self, micro_batch: MicroBatch) -> bool:
        tester = self._tester
        # Twice, and a sound batch must still pass: the model may fail for reasons of its own.
        fails = tester.fails(micro_batch) and tester.fails(micro_batch)
        return bool(fails) and not (
            tester.fails(self._sound) or tester.fails_for_its_size(micro_batch, self._sound)
        )

    def _blame(self, micro_batch: MicroBatch, report: ScanReport) -> None:
        data = self._workload.data
        found = bad_batch(data, micro_batch, self._tester.bad_rows(micro_batch))
        if report.batch is None:
            report.batch = found
            report.origin, report.buffer = self._trace(micro_batch)
            own = ranks.rank() if self._parts > 1 else None
            report.rank = own if self._tester.failing_rank is None else self._tester.failing_rank
        if found.indices:
            self._bad_positions += [found.indices[row] for row in found.rows]
        samples, files = samples_and_files(data, self._bad_positions[:MAX_LISTED])
        report.batch = replace(report.batch, samples=samples, files=files)

    def _tracer(self) -> Tracer:
        assembly = self._stepper.assembly
        return Tracer(assembly.workload.model, assembly.parameters)

    def _trace(self, micro_batch: MicroBatch) -> tuple[Origin, str | None]:
        """Where it goes wrong, and the buffer that it spoils, if that is all it does."""
        self._tester.restore_buffers()
        tracer = self._tracer()
        with tracer.following(micro_batch.batch):
            culprit = self._tester.culprit(micro_batch)
        buffers = self._stepper.checks.watcher.buffers()
        spoilt = (name for name, each in buffers.items() if each is culprit)
        return tracer.origin_of(culprit), next(spoilt, None)

    def _remainder(self, batch_size: int) -> Remainder | None:
        """What the last batch of an epoch does, if the job gets that far."""
        workload = self._workload
        sound = self._sound
        if workload.drop_last or not is_map_style(workload.data):
            return None
        total = len(workload.data)
        micro = workload.micro_batch_size or batch_size
        left = groups_in(total % batch_size, ranks.world_size()) % micro
        is_reached = total // batch_size < self._stepper.assembly.spec.job_steps
        if not (is_reached and 0 < left < sound.size):
            return None
        short = self._tester.subset(sound, range(left))
        try:
            fails = self._tester.culprit(short) is not None and self._tester.fails(sound) is False
            return Remainder(left, batch_size, total, self._trace(short)[0]) if fails else None
        except Exception as error:
            last_line = failure_of(error).detail.rpartition("\n")[2]
            return Remainder(left, batch_size, total, Origin(), last_line)

    def _evaluate(self, micro_batch: MicroBatch) -> Origin | None:
        tracer = self._tracer()
        try:
            if self._tester.culprit(micro_batch, evaluating=True) is None:
                return None
            self._tester.restore_buffers()
            with tracer.following(micro_batch.batch):
                loss = self._tester.culprit(micro_batch, evaluating=True)
        except Exception:
            return None  # a loss need not work in evaluation mode
        # If by now it fails in training mode too, the mode is not the reason.
        return None if self._tester.fails(micro_batch) else tracer.origin_of(loss)


def _merged(reports: list[ScanReport], parts: int) -> ScanReport | None:
    """The findings of the first part that has any, and what was covered of them all."""
    if not reports:
        return None
    totals = [report.total for report in reports if report.total is not None]
    return replace(
        max(reports, key=lambda each: (bool(each.batch), bool(each.remainders or each.outliers))),
        total=sum(totals) if len(totals) == parts else None,
        scanned=sum(report.scanned for report in reports),
        forwarded=sum(report.forwarded for report in reports),
    )


def _with_samples(workload: Workload) -> Workload:
    """Replace a plain DataLoader by its data set, whose samples have indices and file names."""
    loader = workload.batches
    if type(loader) is not DataLoader or loader.batch_size is None:
        return workload
    if type(loader.sampler) not in (RandomSampler, SequentialSampler, DistributedSampler):
        return workload
    return replace(
        workload,
        batches=None,
        data=loader.dataset,
        collate=loader.collate_fn,
        drop_last=loader.drop_last,
    )


def _largest_by_sample(micro_batch: MicroBatch) -> dict[str, Any]:
    """For each float field, each sample's largest magnitude; NaN and Inf come through."""
    largest = {}
    for name, tensor in named_tensors(micro_batch.batch):
        if tensor.is_floating_point() and tensor.numel() and tensor.layout is torch.strided:
            rows = micro_batch.size if tensor.dim() and len(tensor) == micro_batch.size else 1
            values = tensor.reshape(rows, -1).abs().amax(1).double().numpy(force=True)
            largest[name] = np.resize(values, micro_batch.size)
    return largest


def _outliers(workload: Workload, peaks: dict[str, list[tuple[Any, Any]]]) -> Outliers | None:
    for name, batches in peaks.items():
        values = np.concatenate([each for _, each in batches])
        usable = values[np.isfinite(values) & (values > 0)]
        if not len(usable):
            continue
        typical = float(np.percentile(usable, 90, method="lower"))
        # The lowest float is a mask, as -inf is.
        is_extreme = (values > EXTREME * typical) & (values < torch.finfo().max)
        if is_extreme.any():
            positions = _extreme_positions(workload, name, batches, is_extreme, EXTREME * typical)
            samples = sorted(
                set(users_indices(workload.data, itertools.islice(positions, MAX_LISTED)))
            )
            largest = float(values[is_extreme].max())
            return Outliers(field=name, samples=samples, largest=largest, typical=typical)
    return None


def _extreme_positions(
    workload: Workload, name: str, batches: list[tuple[Any, Any]], is_extreme: Any, limit: float
) -> Iterator[int]:
    """Yield the positions of the extreme samples.

    After a `collate` of the user's a row need not be a sample, so each is looked at alone.
    """
    rows_are_samples = workload.collate in (None, default_collate)
    ends = np.cumsum([len(values) for _, values in batches])
    for (positions, _), flags in zip(batches, np.split(is_extreme, ends[:-1]), strict=True):
        if positions is None or not flags.any():
            continue
        if rows_are_samples:
            yield from itertools.compress(positions, flags)
        elif is_map_style(workload.data):
            yield from (at for at in positions if _largest_alone(workload, at, name) > limit)


def _largest_alone(workload: Workload, position: int, name: str) -> float:
    try:
        largest = _largest_by_sample(fetch(workload, [position]))
    except Exception:  # a `collate` that mixes samples needs several
        return 0.0
    # In a list of images, the field is named after its place in the batch.
    fields = [largest[name]] if name in largest else largest.values()
    return max((float(values.max()) for values in fields), default=0.0)
