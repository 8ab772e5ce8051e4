"""Call the factory for one trial, and put what it returns on the device."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialSpec
from stabsearch.hook.install import discard_writes, phase
from stabsearch.hook.optimizer import Overrides, options_of
from stabsearch.instrument import ranks
from stabsearch.instrument.cures import Cures
from stabsearch.instrument.randomness import seed_everything, seed_of_rank
from stabsearch.instrument.watcher import named_parameters
from stabsearch.runners.factory import memory, tf32
from stabsearch.runners.factory.data import MicroBatch, steps_of
from stabsearch.runners.factory.fallbacks import Fallbacks, fallbacks_for
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.parallel import Replicas
from stabsearch.runners.factory.placement import Placement, placement_for
from stabsearch.runners.factory.precision import Precision, make_current
from stabsearch.runners.factory.prefetch import Prefetcher
from stabsearch.runners.factory.schedule import Schedule, as_list
from stabsearch.runners.factory.workload import TrialContext, Workload


@dataclass(frozen=True, kw_only=True)
class Assembly:
    spec: TrialSpec
    workload: Workload
    precision: Precision
    placement: Placement
    fallbacks: Fallbacks
    optimizers: list[torch.optim.Optimizer]
    # The options that the optimizers had as they were built, and the cell's values for them.
    options: list[str]
    overrides: Overrides
    cures: Cures
    schedule: Schedule
    parameters: dict[str, torch.Tensor]
    replicas: Replicas
    prefetcher: Prefetcher

    @property
    def max_grad_norm(self) -> float | None:
        return self.spec.settings.cell.max_grad_norm or self.workload.max_grad_norm

    def place(self, batch: Any) -> Any:
        return self.placement.batch(batch)

    def steps(self, workload: Workload, seed: int) -> Iterator[list[MicroBatch]]:
        """The steps to train on."""
        size = self.spec.settings.cell.batch_size
        taken = workload.start_step if self.spec.is_rescue else 0
        return self.prefetcher.over(steps_of(workload, size, seed, taken))


@contextmanager
def built(factory: Factory, spec: TrialSpec, device: torch.device) -> Iterator[Assembly]:
    """The trial, ready to train. Torch's flags and any shared weights are put back after it."""
    with tf32.flags_restored():  # the factory may set them too
        workload = call_factory(factory, spec, device)
        with ready(workload, spec, device, fallbacks_for(factory, spec.settings.cell)) as assembly:
            yield assembly


@contextmanager
def ready(
    workload: Workload, spec: TrialSpec, device: torch.device, fallbacks: Fallbacks
) -> Iterator[Assembly]:
    precision = Precision(spec.settings.cell.precision, device)
    with precision.applied(), assemble(workload, spec, precision, fallbacks) as assembly:
        memory.expect_release(assembly.parameters.values())
        yield assembly


def call_factory(factory: Factory, spec: TrialSpec, device: torch.device) -> Workload:
    cell = spec.settings.cell
    discard_writes()  # or it might resume from a checkpoint of its last call
    seed_everything(spec.seed)
    context = TrialContext(
        lr=spec.settings.lr,
        warmup_steps=spec.warmup_steps,
        precision=cell.precision,
        batch_size=cell.batch_size,
        seed=spec.seed,
        device=device,
        job_steps=spec.job_steps,
        rank=ranks.rank(),
        world_size=ranks.world_size(),
    )
    make_current(device)
    with phase("building"):
        workload = factory(context, **dict(cell.params))
    make_current(device)  # a Trainer's arguments choose cuda:0
    if not isinstance(workload, Workload):
        raise StabsearchError(
            f"The factory returned {type(workload).__name__}. "
            "Return `ss.Workload(model=..., data=..., loss=...)`."
        )
    if not isinstance(workload.model, torch.nn.Module):
        kind = type(workload.model).__name__
        raise StabsearchError(f"Workload: `model` must be a torch.nn.Module, not {kind}.")
    return workload


@contextmanager
def assemble(
    workload: Workload, spec: TrialSpec, precision: Precision, fallbacks: Fallbacks
) -> Iterator[Assembly]:
    model = workload.model
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained and workload.optimizer is None:
        raise StabsearchError("The model has no parameter that requires a gradient.")
    optimizers = as_list(workload.optimizer) or [torch.optim.AdamW(trained, lr=spec.settings.lr)]
    for optimizer in optimizers:
        if not isinstance(getattr(optimizer, "param_groups", None), list):
            raise StabsearchError(
                "Workload: `optimizer` must be a built optimizer, such as "
                "`torch.optim.AdamW(model.parameters(), lr=trial.lr)`."
            )
    parameters = named_parameters([model], optimizers)
    placement = placement_for(model, precision, fallbacks)
    if ranks.rank():  # each has its own dropout and noise
        seed_everything(seed_of_rank(spec.seed, ranks.rank()))
    cures = Cures(dict(spec.settings.cell.cures))
    with placement.model(model, parameters.values()), closing(cures):
        cures.attach(model)
        for optimizer in optimizers:
            if optimizer.state:
                # Loading casts the state to match the weights; copying spares the checkpoint.
                groups = optimizer.param_groups
                optimizer.load_state_dict(deepcopy(optimizer.state_dict()))
                optimizer.param_groups = groups
        _enter_training_mode(model)
        schedule = Schedule(workload, optimizers, spec)
        options = options_of(optimizers)
        overrides = Overrides(dict(spec.settings.cell.optimizer))
        overrides.apply(optimizers)
        yield Assembly(
            spec=spec,
            workload=workload,
            precision=precision,
            placement=placement,
            fallbacks=fallbacks,
            optimizers=optimizers,
            options=options,
            overrides=overrides,
            cures=cures,
            schedule=schedule,
            parameters=parameters,
            replicas=Replicas(workload, parameters.values()),
            prefetcher=Prefetcher(precision.device),
        )


def _enter_training_mode(model: torch.nn.Module) -> None:
    """Put the model in training mode, but for the parts that were taken out on purpose.

    Pretrained models load in evaluation mode.
    """
    deliberate = [
        child
        for parent in model.modules()
        for child in parent.children()
        if parent.training
        and not child.training
        and not (child._modules and any(weight.requires_grad for weight in child.parameters()))
    ]
    model.train()
    for child in deliberate:
        child.eval()
