"""The worker's side of the preflight: run a few steps, and note what the settings changed."""

import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.core.worker_reports import DryRun
from stabsearch.hook.optimizer import options_of
from stabsearch.instrument import ranks
from stabsearch.instrument.failures import failure_of
from stabsearch.instrument.movement import sample_of
from stabsearch.instrument.rates import rate_of
from stabsearch.instrument.tap import Tap
from stabsearch.instrument.tensors import holds_values, is_quantized, local_shard, named_tensors
from stabsearch.instrument.traits import (
    is_normalised,
    is_pretrained,
    optimizer_report,
    shrinkage_of,
)
from stabsearch.runners.attached.run import Channel
from stabsearch.runners.attached.trial import TrialRun
from stabsearch.runners.factory import tf32
from stabsearch.runners.factory.assembly import Assembly, call_factory
from stabsearch.runners.factory.data import MicroBatch, is_map_style
from stabsearch.runners.factory.held_out import try_held_out
from stabsearch.runners.factory.loading import Factory, unread_params
from stabsearch.runners.factory.loop import Observer, OnStep, Sequel, run_trial
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.stepper import Stepper
from stabsearch.runners.factory.workload import Workload

# Steps of a schedule that are played through without training.
MAX_SCHEDULE_STEPS = 5000


def run_dry(
    factory: Factory, spec: TrialSpec, device: torch.device, on_step: OnStep
) -> TrialResult:
    unread = unread_params(factory, [name for name, _ in spec.settings.cell.params])
    spec = replace(spec, kind=Kind.PREFLIGHT)
    return run_trial(factory, spec, device, on_step, lambda: _DryRunObserver(factory, unread))


class _DryRunObserver(Observer):
    def __init__(self, factory: Factory, unread: list[str]) -> None:
        self._factory = factory
        self._unread_params = unread
        self._rates: list[list[float]] = []
        self._shapes: list[list[int]] = []
        self._batch_size: int | None = None
        self._batch_size_if_fixed: int | None = None
        self._ranks_share_batches = False
        self._at_start: dict[str, list[float] | None] = {}
        self._sequel: Sequel | None = None

    def assembled(self, assembly: Assembly) -> None:
        self._at_start = _trained_values(assembly.parameters)

    def sequel(self) -> Sequel | None:
        return self._sequel

    def steps(self, assembly: Assembly) -> Iterator[list[MicroBatch]]:
        for micro_batches in super().steps(assembly):
            if not self._rates:
                self._note_first(micro_batches, is_ready=assembly.workload.data is None)
            self._rates.append(assembly.schedule.rates)
            yield micro_batches

    def run_own_loop(self, loop: OwnLoop, result: TrialResult) -> None:
        workload = loop.workload
        weights = dict(workload.model.named_parameters())
        self._at_start = _trained_values(weights)
        run = loop.run(_DryTrialRun, result)
        if not run.optimizers:
            return
        if not workload.loop.has_scheduler and len(set(map(tuple, run.own_rates))) > 1:
            raise StabsearchError(
                "The module sets the learning rate by hand, so its warmup is not known. Return a "
                "scheduler from `configure_optimizers`, or sweep the script as a command."
            )
        steerer = run.tap.steerer
        rates = [run.own_rates, steerer.lr_scale, steerer.steering.warmup_steps]
        result.optimizers = optimizer_report(run.optimizers, run.options, steerer.overrides)
        self._conclude(
            loop,
            weights,
            run.optimizers[0],
            result,
            own_scheduler=workload.loop.has_scheduler,
            launch=workload.launch,
            batch_size=None,
            data_size=workload.loop.data_size,
            has_validation=workload.loop.evaluates,
            validation_error=None,
            held_out_unit=1,
            shapes=_digest(run.shapes),
            rates=_digest(rates),
            behaviour=_digest([result.curves, result.movement, str(workload.model), rates]),
        )

    def _note_first(self, micro_batches: list[MicroBatch], *, is_ready: bool) -> None:
        named = named_tensors([each.batch for each in micro_batches])
        tensors = [tensor for _, tensor in named if tensor.dim()]
        self._shapes = [list(tensor.shape) for tensor in tensors]
        self._batch_size = sum(ranks.gather(sum(each.size for each in micro_batches)))
        if (layout := micro_batches[0].layout) and layout.size_if_fixed:
            self._batch_size_if_fixed = layout.size_if_fixed * ranks.world_size()
        if is_ready and ranks.world_size() > 1:
            digests = ranks.gather(_digest([tensor.double().sum().item() for tensor in tensors]))
            self._ranks_share_batches = bool(tensors) and len(set(digests)) == 1

    def ended(self, stepper: Stepper, result: TrialResult) -> None:
        assembly = stepper.assembly
        workload = assembly.workload
        validation_error = None
        unit = 1
        try:
            unit = try_held_out(stepper)
        except Exception as error:
            validation_error = failure_of(error).detail
        # A run that failed early has seen fewer rates, so all are played to the same step.
        with suppress(Exception):  # the audit reports a schedule that raises
            for _ in range(min(assembly.spec.job_steps, MAX_SCHEDULE_STEPS) - len(self._rates)):
                self._rates.append(assembly.schedule.rates)
                assembly.schedule.advance(0.0)
        options = [
            {key: value for key, value in group.items() if key != "params"}
            for optimizer in assembly.optimizers
            for group in optimizer.param_groups
        ]
        behaviour = [result.curves, result.movement, str(assembly.workload.model), options]
        result.optimizers = optimizer_report(
            assembly.optimizers, assembly.options, assembly.overrides
        )
        self._conclude(
            assembly,
            assembly.parameters,
            assembly.optimizers[0],
            result,
            own_scheduler=assembly.workload.scheduler is not None,
            launch=None,
            batch_size=self._batch_size,
            batch_size_if_fixed=self._batch_size_if_fixed,
            ranks_share_batches=self._ranks_share_batches,
            data_size=_samples_in_epoch(workload, self._batch_size),
            has_validation=workload.validation is not None and not validation_error,
            validation_error=validation_error,
            held_out_unit=unit,
            shapes=_digest(self._shapes) if self._shapes else None,
            rates=_digest(self._rates),
            behaviour=_digest([*behaviour, self._rates, assembly.max_grad_norm]),
        )

    def _conclude(
        self,
        trial: Assembly | OwnLoop,
        weights: Mapping[str, torch.Tensor],
        optimizer: torch.optim.Optimizer,
        result: TrialResult,
        **of_the_loop: Any,
    ) -> None:
        """Complete the dry run's report, and leave the comparison with a twin for the sequel."""
        dry_run = DryRun(
            environment={"device": result.device, "torch": str(torch.__version__)},
            optimizer=type(optimizer).__name__,
            shared_weights=[],
            kept_frozen_half=trial.placement.keeps_half,
            widened_frozen_half=trial.fallbacks.widen_frozen,
            unread_params=self._unread_params,
            normalised=is_normalised(trial.workload.model),
            shrinkage=shrinkage_of(optimizer),
            **of_the_loop,
        )
        traces = {
            name: _Trace.of(weights[name], None if result.worker_lost else at_start)
            for name, at_start in self._at_start.items()
        }
        build = partial(call_factory, self._factory, trial.spec, trial.precision.device)
        self._sequel = partial(_compare_with_twin, build, traces, dry_run, result)


class _DryTrialRun(TrialRun):
    """Notes what the settings did to a framework's first steps."""

    def __init__(self, tap: Tap, spec: TrialSpec, channel: Channel) -> None:
        super().__init__(tap, spec, channel)
        self.optimizers: list[torch.optim.Optimizer] = []
        self.options: list[str] = []
        self.own_rates: list[list[float]] = []
        # Of the first inputs, and then the number of backward passes in the first step.
        self.shapes: list[Any] = []

    def looks_at(self, step: int) -> bool:
        return step == 1

    @contextmanager
    def around_step(self, inputs: Any) -> Iterator[None]:
        self.shapes += [list(tensor.shape) for _, tensor in named_tensors(inputs)]
        yield

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.optimizers:
            self.optimizers = self.tap.optimizers
            self.options = options_of(self.optimizers)
            self.shapes.append(sum(map(len, self.tap.losses.values())))
        groups = (group for each in self.optimizers for group in each.param_groups)
        self.own_rates.append(list(map(rate_of, groups)))
        super().before_update(optimizer)


@dataclass(frozen=True)
class _Trace:
    """What tells a trained weight in a later model, and does not keep its memory alive."""

    memory: weakref.ref[Any]
    # A sample of its last values, if training changed them.
    values: list[float] | None

    @classmethod
    def of(cls, weight: torch.Tensor, at_start: list[float] | None) -> "_Trace":
        values = _values(weight) if at_start else None
        return cls(weakref.ref(_memory(weight)), None if values == at_start else values)


def _compare_with_twin(
    build: Callable[[], Workload],
    traces: dict[str, _Trace],
    dry_run: DryRun,
    result: TrialResult,
) -> None:
    """Build the model again, to find the weights that it would take over from the last trial."""
    with tf32.flags_restored():
        twin = build().model
    weights = dict(twin.named_parameters())
    memories = {id(each): each for each in map(_memory, weights.values())}
    shared = [
        name
        for name, trace in traces.items()
        if id(trace.memory()) in memories
        or (trace.values and name in weights and trace.values == _values(weights[name]))
    ]
    result.dry_run = replace(dry_run, shared_weights=shared, pretrained=is_pretrained(twin))


def _samples_in_epoch(workload: Workload, batch_size: int | None) -> int | None:
    if is_map_style(workload.data):
        return len(workload.data)
    steps = None
    with suppress(TypeError):  # a loader over a stream has no length
        batches: Any = workload.batches
        steps = len(batches() if callable(batches) else batches)
    return steps and batch_size and steps * batch_size


def _memory(weight: torch.Tensor) -> object:
    """The object that lives for as long as its values do."""
    if not holds_values(weight) or is_quantized(weight):
        return weight
    return local_shard(weight).untyped_storage()


def _trained_values(weights: Mapping[str, torch.Tensor]) -> dict[str, list[float] | None]:
    return {name: _values(weight) for name, weight in weights.items() if weight.requires_grad}


def _values(weight: torch.Tensor) -> list[float] | None:
    if not holds_values(weight) or is_quantized(weight):
        return None
    return sample_of(weight).tolist()


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
