"""Look where short trials do not: all of the data, an epoch's last batch, evaluation mode."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from stabsearch.core.experiment import ScanRequest
from stabsearch.core.trial import TrialResult
from stabsearch.diagnosis.worker.shrink import BatchTester, describe_rows, file_name
from stabsearch.diagnosis.worker.tracer import Tracer
from stabsearch.training.assembly import Assembly
from stabsearch.training.data import MicroBatch, collated, fetch, is_map_style, steps_of
from stabsearch.training.factory import explain
from stabsearch.training.loop import Observer, OnStep
from stabsearch.training.stepper import Stepper
from stabsearch.training.tensors import is_finite, named_tensors
from stabsearch.training.workload import Workload

# A sample is extreme when its largest value is this many times that of a typical sample.
EXTREME = 1e3
MAX_SUSPECT_BATCHES = 24
MAX_LISTED = 100


class Scanner(Observer):
    """Runs before any training: a trial of no steps, which does its work when it ends."""

    def __init__(self, survey: ScanRequest, on_step: OnStep) -> None:
        self._survey, self._on_step = survey, on_step

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        return iter(())

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        if result.outcome.failed:
            return
        self._stepper, self._tester = stepper, BatchTester(stepper)
        assembly = stepper.assembly
        self._workload = _with_samples(assembly.workload)
        self._size = assembly.workload.micro_batch_size or assembly.spec.settings.cell.batch_size
        early = list(itertools.islice(self._in_order(), 4))
        self._sound = next((each for each in early if self._tester.fails(each) is False), None)
        # With no sound batch to compare with, the trials will show what is wrong.
        if self._sound is not None:
            result.findings.update(self._scan())
            result.findings["remainders"] = list(
                filter(None, map(self._remainder, self._survey.batch_sizes))
            )
            result.findings["evaluation"] = self._evaluate(self._sound)
        result.findings["extra_steps"] = self._tester.passes

    def _in_order(self) -> Iterator[MicroBatch]:
        workload, size = self._workload, self._size
        if workload.data is None:
            steps = steps_of(workload, self._stepper.assembly.spec.settings.cell.batch_size, 0)
            count = len(workload.batches) if hasattr(workload.batches, "__len__") else None  # type: ignore[arg-type]
            for step in itertools.islice(steps, count or self._survey.max_batches):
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
            for _ in range(self._survey.max_batches):
                if not (pairs := list(itertools.islice(stream, size))):
                    return
                yield collated(workload, [item for _, item in pairs], [index for index, _ in pairs])

    def _scan(self) -> dict[str, Any]:
        survey, data = self._survey, self._workload.data
        deadline = time.monotonic() + (survey.seconds or math.inf)
        peaks: dict[str, list[tuple[Any, Any]]] = {}
        faults: list[dict[str, Any]] = []
        scanned = forwarded = suspects = 0
        forward_seconds, complete = 0.0, True
        for number, micro_batch in enumerate(self._in_order(), 1):
            self._on_step(1)
            largest = _largest_by_sample(micro_batch)
            for name, values in largest.items():
                peaks.setdefault(name, []).append((micro_batch.samples, values))
            scanned += micro_batch.size
            odd = any(
                not np.isfinite(values).all() or values.max() > 1e15 for values in largest.values()
            )
            # Running the model may take half of the time; reading alone is quicker.
            routine = survey.max_forward is None or (
                number <= survey.max_forward and forward_seconds < (survey.seconds or math.inf) / 2
            )
            if routine or (odd and suspects < MAX_SUSPECT_BATCHES):
                began = time.monotonic()
                suspects += not routine
                forwarded += micro_batch.size
                if len(faults) < MAX_SUSPECT_BATCHES and (fault := self._fault_in(micro_batch)):
                    faults.append(fault | {"batch_number": number})
                forward_seconds += time.monotonic() - began
            if time.monotonic() > deadline:
                complete = False
                break
        total = len(data) if is_map_style(data) else None
        if total is None and complete and number < survey.max_batches:
            total = scanned
        found: dict[str, Any] = {
            "total": total,
            "scanned": min(scanned, total or scanned),
            "forwarded": min(forwarded, total or forwarded),
            "extreme": _extreme(peaks),
        }
        if faults:
            samples = sorted({index for fault in faults for index in fault["samples"]})[:MAX_LISTED]
            files = list(filter(None, (file_name(data, index) for index in samples)))
            found["fault"] = faults[0] | {"samples": samples, "files": files}
        return found

    def _fault_in(self, micro_batch: MicroBatch) -> dict[str, Any] | None:
        tester, sound = self._tester, self._sound
        assert sound is not None
        # Twice, and a sound batch must still pass: the model may fail for reasons of its own.
        if not (tester.fails(micro_batch) and tester.fails(micro_batch)) or tester.fails(sound):
            return None
        if micro_batch.size < sound.size and tester.fails(
            tester.subset(sound, range(micro_batch.size))
        ):
            return None
        rows = tester.bad_rows(micro_batch)
        return describe_rows(self._workload.data, micro_batch, rows) | self._trace(micro_batch)

    def _trace(self, micro_batch: MicroBatch) -> dict[str, Any]:
        self._tester.restore_buffers()
        tracer = Tracer(self._stepper.assembly)
        with tracer.following(micro_batch.batch):
            culprit = self._tester.culprit(micro_batch)
        origin = tracer.origin_of(culprit)
        buffers = self._stepper.watcher.buffers().items()
        spoilt = next((name for name, buffer in buffers if buffer is culprit), None)
        return {"origin": origin and asdict(origin), "buffer": spoilt}

    def _remainder(self, batch_size: int) -> dict[str, Any] | None:
        """What the last batch of an epoch does, if the job gets that far."""
        workload, sound = self._workload, self._sound
        if sound is None or workload.drop_last or not is_map_style(workload.data):
            return None
        total, micro = len(workload.data), workload.micro_batch_size or batch_size
        left, step = total % batch_size % micro, total // batch_size + 1
        if not 0 < left < sound.size or step > self._stepper.assembly.spec.job_steps:
            return None
        short = self._tester.subset(sound, range(left))
        found = {"batch_size": batch_size, "data_size": total, "short_batch": left, "step": step}
        try:
            fails = self._tester.culprit(short) is not None and self._tester.fails(sound) is False
            return found | self._trace(short) if fails else None
        except Exception as error:
            return found | {"error": explain(error).rpartition("\n")[2]}

    def _evaluate(self, micro_batch: MicroBatch) -> dict[str, Any]:
        self._tester.restore_buffers()
        self._stepper.assembly.workload.model.eval()
        tracer = Tracer(self._stepper.assembly)
        try:
            if is_finite(self._stepper.loss_of(micro_batch)):
                return {"finite": True}
            with tracer.following(micro_batch.batch):
                loss = self._stepper.loss_of(micro_batch)
        except Exception as error:
            return {"error": explain(error).rpartition("\n")[2]}
        finally:
            self._stepper.assembly.workload.model.train()
        if self._tester.fails(micro_batch):
            return {}  # by now it fails in training mode too, so the mode is not the reason
        origin = tracer.origin_of(loss)
        return {"finite": False, "origin": origin and asdict(origin)}


def _with_samples(workload: Workload) -> Workload:
    """Behind a plain DataLoader lies a data set, whose samples have indices and file names."""
    loader = workload.batches
    plain = (
        type(loader) is DataLoader
        and loader.batch_size is not None
        and type(loader.sampler) in (RandomSampler, SequentialSampler)
    )
    if not (plain and isinstance(loader, DataLoader)):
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


def _extreme(peaks: dict[str, list[tuple[Any, Any]]]) -> dict[str, Any] | None:
    for name, batches in peaks.items():
        values = np.concatenate([each for _, each in batches])
        usable = values[np.isfinite(values) & (values > 0)]
        if not len(usable):
            continue
        typical = float(np.percentile(usable, 90, method="lower"))
        # The lowest float is a mask, as -inf is.
        rows = np.flatnonzero((values > EXTREME * typical) & (values < torch.finfo().max))
        if len(rows):
            indices = [index for samples, _ in batches for index in samples or ()]
            samples = sorted({indices[row] for row in rows})[:MAX_LISTED] if indices else []
            largest = float(values[rows].max())
            return {"field": name, "samples": samples, "largest": largest, "typical": typical}
    return None
