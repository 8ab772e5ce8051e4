"""Train a factory's whole job, with the steps that its trials took, under the rewinding guard."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.guard.guard import Guard
from stabsearch.training.assembly import Assembly, built
from stabsearch.training.factory import Factory
from stabsearch.training.loop import run_trial
from stabsearch.training.nonfinite import NonFinite
from stabsearch.training.stepper import Stepper
from stabsearch.training.workload import Workload

OnStep = Callable[[int, float, Workload], object]


def train_job(
    factory: Factory, spec: TrialSpec, device: torch.device, on_step: OnStep | None
) -> Workload:
    # A trial finds out by failing whether it must keep a graph or widen a frozen base.
    run_trial(factory, replace(spec, kind=Kind.PREFLIGHT, steps=1), device)
    with built(factory, spec, device) as assembly:
        _take_steps(assembly, on_step)
        model = assembly.workload.model
        buffers = [(module, dict(module._buffers)) for module in model.modules()]
        frozen = [
            (weight, weight.data)
            for weight in model.parameters()
            if type(weight) is torch.nn.Parameter and not weight.requires_grad
        ]
    # Leaving the block puts buffers and frozen weights back for the next trial. A job keeps them.
    for module, trained in buffers:
        module._buffers.update(trained)
    for weight, values in frozen:
        weight.data = values
    return assembly.workload


def _take_steps(assembly: Assembly, on_step: OnStep | None) -> None:
    workload = assembly.workload
    guard = Guard(workload.model, assembly.optimizers, scheduler=workload.scheduler, rewind=True)
    stepper = Stepper(assembly)
    batches = assembly.steps(workload, assembly.spec.seed)
    for step in range(1, assembly.spec.steps + 1):
        try:
            loss = stepper.step(next(batches), spread=False)["loss"]
        except NonFinite:
            guard.step(math.nan)  # it goes back, or raises
            scale = stepper.scale
            stepper = Stepper(assembly)
            stepper.scale = scale
            continue
        assembly.schedule.advance(loss)
        if stepper.overflowed:  # the update was skipped
            workload.model.zero_grad()
        guard.step(loss)
        if on_step:
            on_step(step, loss, workload)
