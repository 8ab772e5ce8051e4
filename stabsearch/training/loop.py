"""The one training loop. Trials, confirmation and replays all run through it."""

import gc
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from statistics import fmean, median
from typing import Any

import torch

from stabsearch.core.trial import Kind, Outcome, TrialResult, TrialSpec
from stabsearch.judging.run_monitor import Alarm, RunMonitor
from stabsearch.training import memory
from stabsearch.training.assembly import Assembly, assemble, call_factory
from stabsearch.training.data import MicroBatch, steps_of
from stabsearch.training.factory import Factory, explain
from stabsearch.training.movement import Movement
from stabsearch.training.peaks import Peaks
from stabsearch.training.precision import Precision, device_name
from stabsearch.training.randomness import borrowed_randomness
from stabsearch.training.stepper import NonFinite, Stepper
from stabsearch.training.tensors import holds_values, joint_norm

SPREAD_EVERY = 4
TREND_SAMPLES = 16
PROBED_SAMPLES = 32
# Torch raises plain RuntimeErrors for these, so its words are all that tells them apart.
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS|AcceleratorError")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
# Some operations refuse a NaN, so the run ends with their complaint instead of a NaN loss.
_NAN_COMPLAINT = re.compile(r"\b(nans?|inf|non-?finite)\b|input should be between 0 and 1", re.I)

OnStep = Callable[[int], None]


class Observer:
    """Looks on while a trial runs. Ordinary trials use this one, which does nothing."""

    def assembled(self, assembly: Assembly) -> None:
        """Before the first step."""

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        spec = assembly.spec
        return steps_of(assembly.workload, spec.settings.cell.batch_size, spec.seed)

    def around(self, step: int, stepper: Stepper) -> AbstractContextManager[Any]:
        """What the step runs inside."""
        return nullcontext()

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        """After the last step, however the trial ended."""


def run_trial(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    on_step: OnStep = lambda step: None,
    observer: Observer | None = None,
) -> TrialResult:
    """Never raises: whatever happens is an outcome."""
    started = time.perf_counter()
    result = TrialResult(device=device_name(device))
    observer = observer or Observer()
    memory.reset_peak(device)
    try:
        with ExitStack() as stack:
            workload = call_factory(factory, spec, device)
            precision = Precision(spec.settings.cell.precision, device)
            stack.enter_context(precision.applied())
            assembly = stack.enter_context(assemble(workload, spec, precision))
            observer.assembled(assembly)
            stepper = Stepper(assembly)
            _train(stepper, observer, result, on_step)
            observer.ended(stepper, result)
    except (Exception, SystemExit) as error:
        oom = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
        result.outcome, result.detail = Outcome.OOM if oom else Outcome.ERROR, explain(error)
        result.cuda_error = bool(_CUDA_ERROR.search(repr(error)))
    result.peak_memory_mb = memory.peak_mb(device)
    if result.outcome is Outcome.OOM:
        gc.collect()  # the traceback held the tensors, and the next trial needs the room
        torch.cuda.empty_cache()  # as may another worker on the same GPU
    result.seconds = time.perf_counter() - started
    return result


def _train(stepper: Stepper, observer: Observer, result: TrialResult, on_step: OnStep) -> None:
    if bad := _nan_at_start(stepper.assembly):
        result.outcome, result.phase, result.where = Outcome.NONFINITE, "init", bad
        result.detail = f"NaN in {bad}"
        return
    if not stepper.assembly.spec.steps:
        return
    steps, movement = observer.steps(stepper.assembly), Movement(stepper.assembly.optimizers)
    try:
        alarm = _take_steps(stepper, steps, observer, result, on_step)
    except NonFinite as failure:
        result.outcome, result.phase, result.detail = Outcome.NONFINITE, failure.phase, str(failure)
        result.where, result.steps = failure.where, result.steps - failure.steps_ago
        stepper.culprit = failure.tensor
    except (RuntimeError, ValueError, AssertionError, FloatingPointError) as error:
        if not _NAN_COMPLAINT.search(str(error)):
            raise
        result.outcome, result.phase, result.detail = Outcome.NONFINITE, "forward", explain(error)
        result.cuda_error = bool(_CUDA_ERROR.search(repr(error)))
    else:
        if alarm:
            result.outcome, result.detail = alarm.outcome, alarm.detail
            result.loss_scale_collapsed = alarm.loss_scale_collapsed
        else:
            result.movement, result.unmoved_share = movement.measure() or (None, None)
            if stepper.assembly.spec.kind is not Kind.PREFLIGHT:
                result.input_gain = _input_gain(stepper, steps)


def _nan_at_start(assembly: Assembly) -> str | None:
    named = assembly.parameters | dict(assembly.workload.model.named_buffers())
    floats = {name: t for name, t in named.items() if holds_values(t) and t.is_floating_point()}
    if joint_norm(floats.values()).isfinite():
        return None
    return next((name for name, tensor in floats.items() if tensor.isnan().any()), None)


def _take_steps(
    stepper: Stepper,
    steps: Iterator[list[MicroBatch]],
    observer: Observer,
    result: TrialResult,
    on_step: OnStep,
) -> Alarm | None:
    assembly, monitor, durations = stepper.assembly, RunMonitor(), []
    spec = assembly.spec
    watches_trends = spec.kind in (Kind.LONGER, Kind.CONFIRM, Kind.FIX)
    trend_every = max(min(20, spec.steps), spec.steps // TREND_SAMPLES)
    for step in range(1, spec.steps + 1):
        began = time.perf_counter()
        micro_batches = next(steps)
        result.steps = step
        peaks = (
            Peaks(assembly.workload.model) if watches_trends and not step % trend_every else None
        )
        with peaks.watching() if peaks else observer.around(step, stepper):
            values = stepper.step(micro_batches, spread=step % SPREAD_EVERY == 1)
        assembly.schedule.advance(values["loss"])
        durations.append(time.perf_counter() - began)

        spread = values.pop("output_spread", None)
        result.skipped_updates += stepper.overflowed
        for name, value in values.items():
            curve = result.curves.setdefault(name, [])
            curve += [None] * (step - 1 - len(curve))  # a name may be missing on some steps
            curve.append(float(f"{value:.7g}") if math.isfinite(value) else None)
        if peaks:
            sampled = {name: value for name, (_, value) in peaks.largest().items()}
            if stepper.scale.enabled:
                sampled["loss_scale"] = stepper.scale.value
            for name, value in sampled.items():
                result.trends.setdefault(name, []).append([step, value])
        on_step(step)

        alarm = monitor.see_loss(values["loss"]) or monitor.see_loss_scale(stepper.scale.value)
        if alarm or (spread is not None and (alarm := monitor.see_output_spread(spread))):
            return alarm
    stepper.check_weights()
    result.step_seconds = median(durations)
    return monitor.finish()


def _input_gain(stepper: Stepper, steps: Iterator[list[MicroBatch]]) -> float | None:
    """How much worse the trained model does when its output cannot depend on its own input."""
    gains: list[float] = []
    probed = 0
    try:
        while stepper.head.found and probed < PROBED_SAMPLES and len(gains) < 4:
            micro_batch = next(steps)[0]
            probed += micro_batch.size
            with borrowed_randomness(probed):  # the same dropout and noise in both passes
                intact = float(stepper.loss_of(micro_batch).detach())
            with borrowed_randomness(probed), stepper.head.input_ablated(micro_batch.size):
                gains.append(float(stepper.loss_of(micro_batch).detach()) - intact)
    except Exception:
        pass  # the trial itself went well, and can be judged without this reading
    finite = [gain for gain in gains if math.isfinite(gain)]
    return fmean(finite) if finite else None
