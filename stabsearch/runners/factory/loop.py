"""Our loop for a factory. Its trials, confirmations and replays all run through it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from statistics import median
from typing import Any

import torch

from stabsearch.core.trial import SETTING_UP, TRIAL_RUNNING, Outcome, TrialResult, TrialSpec
from stabsearch.instrument import ranks
from stabsearch.instrument.endings import blame_training, note_alarm, note_error, note_nonfinite
from stabsearch.instrument.failures import Failure, failure_of, skip_earlier_assertions
from stabsearch.instrument.movement import Movement
from stabsearch.instrument.objective import ObjectiveWatcher
from stabsearch.instrument.peaks import Peaks, is_trend_step
from stabsearch.instrument.traits import parameter_count
from stabsearch.instrument.updates import UpdateNotes
from stabsearch.judging.alarm import Alarm, collapsed_scale
from stabsearch.judging.curves import PART_PREFIX
from stabsearch.judging.output import OutputSpread
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.trial_judge import TrialJudge
from stabsearch.runners.attached.trial import TrialRun, is_measured
from stabsearch.runners.factory import memory, tf32
from stabsearch.runners.factory.assembly import Assembly, call_factory, ready
from stabsearch.runners.factory.batch_norm import refresh_batch_norm
from stabsearch.runners.factory.data import MicroBatch
from stabsearch.runners.factory.fallbacks import fallbacks_for
from stabsearch.runners.factory.fixed_batches import measure_trained, measure_untrained
from stabsearch.runners.factory.held_out import held_out_losses
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.nonfinite import NonFinite, nan_at_start
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.precision import device_name
from stabsearch.runners.factory.prefetch import release_batches
from stabsearch.runners.factory.stepper import Stepper
from stabsearch.runners.factory.warning_log import keeping_warnings
from stabsearch.runners.factory.workload import FrameworkWorkload, Workload

SPREAD_EVERY = 4
COMPILED_SPREAD_EVERY = 64

OnStep = Callable[[int], None]
# Work that calls the factory again. It waits until the trial's own model has been freed.
Sequel = Callable[[], None]


class Observer:
    """Looks on while a trial runs. Ordinary trials use this one, which does nothing."""

    def assembled(self, assembly: Assembly) -> None:
        """Called before the first step."""

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        return assembly.steps(assembly.workload, assembly.spec.seed)

    def around(self, step: int, stepper: Stepper) -> AbstractContextManager[Any]:
        """What the step runs inside."""
        return nullcontext()

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        """Called after the last step, however the trial ended."""

    def run_own_loop(self, loop: OwnLoop, result: TrialResult) -> None:
        """Run a framework's loop. None of the methods above is then called."""
        loop.run(TrialRun, result)

    def sequel(self) -> Sequel | None:
        """Work for after the trial, if any. It must hold on to nothing of the trial's model."""
        return None


def run_trial(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    on_step: OnStep = lambda step: None,
    observe: Callable[[], Observer] = Observer,
) -> TrialResult:
    """Train one trial. It never raises: whatever happens is an outcome."""
    started = time.perf_counter()
    fallbacks = fallbacks_for(factory, spec.settings.cell)
    while True:
        result = TrialResult(device=device_name(device))
        memory.reset_peak(device)
        skip_earlier_assertions()
        with keeping_warnings(result.warnings), suppress(ranks.OutOfStep):
            _attempt(factory, spec, device, observe, result, on_step)
        result.worker_lost |= ranks.need_replacing() or not _still_works(device)
        if not result.worker_lost:
            release_batches(keep=0)
        if not fallbacks.adopt(result):
            break
        on_step(SETTING_UP)
    result.peak_memory_mb = memory.peak_mb(device)
    if result.outcome is Outcome.OOM and not result.worker_lost:
        torch.cuda.empty_cache()  # another worker on the same GPU may need the room
    result.seconds = time.perf_counter() - started
    return result


def _attempt(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    observe: Callable[[], Observer],
    result: TrialResult,
    on_step: OnStep,
) -> None:
    sequel = None
    with memory.released(), _errors_noted(result):
        sequel = _run(factory, spec, device, observe(), result, on_step)
    if sequel:
        on_step(SETTING_UP)
        with memory.released(), _errors_noted(result):
            sequel()


@contextmanager
def _errors_noted(result: TrialResult) -> Iterator[None]:
    """Run the user's code as a part of the trial."""
    TRIAL_RUNNING.set()
    try:
        with ranks.together():
            yield
    except (Exception, SystemExit) as error:
        if not result.worker_lost:  # or it only follows from the first
            _note_failure(result, failure_of(error))
    finally:
        TRIAL_RUNNING.clear()


def _still_works(device: torch.device) -> bool:
    """Whether the device answers. A pass whose errors were ignored may have spoilt it."""
    try:
        return device.type == "cpu" or bool(torch.ones((), device=device))
    except RuntimeError:
        return False


def _run(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    observer: Observer,
    result: TrialResult,
    on_step: OnStep,
) -> Sequel | None:
    began = time.perf_counter()
    fallbacks = fallbacks_for(factory, spec.settings.cell)
    with ExitStack() as stack:
        stack.enter_context(tf32.flags_restored())  # the factory may set them too
        workload: Workload | None = call_factory(factory, spec, device)
        if isinstance(workload, FrameworkWorkload):
            if spec.asks_what_is_declared:
                result.declared = workload.loop.declared()
                return None
            if not (spec.experiment and spec.experiment.scan):
                loop = OwnLoop(workload, spec, device, fallbacks, on_step)
                stack.enter_context(loop.placed())
                observer.run_own_loop(loop, result)
                return observer.sequel()
            workload = workload.loop.samples()
        if workload is None:
            return None
        assembly = stack.enter_context(ready(workload, spec, device, fallbacks))
        observer.assembled(assembly)
        stepper = Stepper(assembly, on_pass=lambda: on_step(max(1, result.steps)))
        batches = []
        result.startup_seconds = time.perf_counter() - began
        if bad := nan_at_start(assembly):
            note_nonfinite(result, "init", bad)
            result.detail = f"NaN in {bad}"
        elif spec.steps:
            steps = observer.steps(assembly)
            _train(stepper, steps, observer, result, on_step)
            if result.outcome is Outcome.STABLE and is_measured(spec):
                batches = measure_trained(stepper, steps, result)
                refresh_batch_norm(stepper, steps)
                # The preflight has reported what raises here.
                with suppress(Exception, SystemExit):
                    result.held_out_losses = held_out_losses(stepper, result)
        result.parameters = parameter_count(assembly.parameters.values())
        observer.ended(stepper, result)
        result.extra_steps = stepper.extra_steps
    if batches:
        return partial(measure_untrained, factory, spec, device, batches, result, on_step)
    return observer.sequel()


def _train(
    stepper: Stepper,
    steps: Iterator[list[MicroBatch]],
    observer: Observer,
    result: TrialResult,
    on_step: OnStep,
) -> None:
    movement = Movement(stepper.assembly.optimizers)
    try:
        with ranks.together():
            alarm = _take_steps(stepper, steps, observer, result, on_step)
    except NonFinite as found:
        note_nonfinite(result, found.phase, found.where, found.rank)
        result.steps -= found.steps_ago
    except (Exception, SystemExit) as error:
        failure = failure_of(error)
        _note_failure(result, failure)
        stepper.assembly.replicas.reshard(interrupted=True)
        cannot_run = failure.out_of_memory or failure.is_refusal or not result.losses
        if cannot_run and not failure.refused_nan:
            raise
        blame_training(result, failure, has_trained=True)
    else:
        if alarm:
            note_alarm(result, alarm)
        else:
            movement.record(result)


def _note_failure(result: TrialResult, failure: Failure) -> None:
    """Note an error, with what it means for this worker and its ranks."""
    note_error(result, failure)
    if failure.rank is not None:
        result.detail = f"On rank {failure.rank}:\n{result.detail}"
    result.rank = failure.rank
    result.worker_lost = failure.cuda_error


def _reads_spread(step: int, stepper: Stepper, output: OutputSpread) -> bool:
    """Whether to read the output's spread in this step.

    For a compiled model that costs an eager step. So it is read seldom until it looks dead, and
    once more while there is still time to confirm that.
    """
    if step % SPREAD_EVERY != 1:
        return False
    readings_left = (stepper.assembly.spec.steps - step) // SPREAD_EVERY + 1
    is_due = step % COMPILED_SPREAD_EVERY == 1 or readings_left == JUDGING.dead_readings
    return is_due or output.looks_dead or not stepper.head.is_compiled


def _take_steps(
    stepper: Stepper,
    steps: Iterator[list[MicroBatch]],
    observer: Observer,
    result: TrialResult,
    on_step: OnStep,
) -> Alarm | None:
    assembly = stepper.assembly
    spec = assembly.spec
    judge = TrialJudge(spec, result)
    output = OutputSpread(is_trained=spec.is_rescue)
    notes = UpdateNotes(spec, result)
    stepper.before_update = notes.before_update
    durations = []
    for step in range(1, spec.steps + 1):
        began = time.perf_counter()
        result.steps = step
        with _watching_objective(result) if step == 1 else nullcontext():
            micro_batches = next(steps)
            peaks = Peaks(assembly.workload.model) if is_trend_step(spec, step) else None
            with peaks.watching() if peaks else observer.around(step, stepper):
                values = stepper.step(micro_batches, spread=_reads_spread(step, stepper, output))
        values |= notes.rate_of(assembly.optimizers)
        assembly.schedule.advance(values["loss"])
        durations.append(time.perf_counter() - began)
        if stepper.is_skipped:
            result.leave_out(step)
            on_step(step)
            continue

        spread = values.pop("output_spread", None)
        result.skipped_updates += stepper.overflowed
        result.record_step(step, {name: float(f"{value:.7g}") for name, value in values.items()})
        if peaks:
            _record_trends(step, peaks, stepper, result)
        # The first step runs eagerly, so compiling comes after it and still counts as setting up.
        if step > 1 or not stepper.head.compiled_layers:
            on_step(step)

        judge.detector.may_rise |= sum(name.startswith(PART_PREFIX) for name in values) > 1
        alarm = judge.see_step(step, values["loss"]) or collapsed_scale(stepper.scale.value)
        if not alarm and spread is not None:
            alarm = output.see(spread)
        if alarm:
            return alarm
    stepper.checks.check_weights()
    result.step_seconds = median(durations)
    return judge.finish()


@contextmanager
def _watching_objective(result: TrialResult) -> Iterator[None]:
    watcher = ObjectiveWatcher()
    with watcher:
        yield
    result.surrogate_loss = any(ranks.gather(watcher.is_surrogate))


def _record_trends(step: int, peaks: Peaks, stepper: Stepper, result: TrialResult) -> None:
    peaks.record(step, result)
    if stepper.scale.enabled:
        result.trends.setdefault("loss_scale", []).append([step, stepper.scale.value])
