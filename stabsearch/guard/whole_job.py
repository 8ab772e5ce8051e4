"""Train a factory's whole job, with the steps that its trials took, under the rewinding guard."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.guard.attached import GuardedJob
from stabsearch.guard.guard import Guard
from stabsearch.instrument.sources import first_line
from stabsearch.runners.factory import tf32
from stabsearch.runners.factory.assembly import Assembly, call_factory, ready
from stabsearch.runners.factory.fallbacks import fallbacks_for
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.nonfinite import NonFinite
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.stepper import Stepper
from stabsearch.runners.factory.workload import FrameworkWorkload, Workload

OnStep = Callable[[int, float, Workload], object]


def train_job(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    on_step: OnStep | None,
    has_reward: bool,
) -> Workload:
    """Train the job. With `has_reward` its loss may rise, since the sweep judged it otherwise."""
    fallbacks = fallbacks_for(factory, spec.settings.cell)
    steps_taken = 0

    def after_step(step: int, loss: float, workload: Workload) -> None:
        nonlocal steps_taken
        steps_taken = step
        if on_step:
            on_step(step, loss, workload)

    while True:
        try:
            return _train(factory, spec, device, after_step, has_reward)
        except Exception as error:
            # As a trial does, it finds out by failing that it must keep a graph or widen a base.
            failure = TrialResult(outcome=Outcome.ERROR, message=first_line(error))
            if steps_taken or not fallbacks.adopt(failure):
                raise


def save_weights(workload: Workload, path: Path) -> None:
    torch.save(workload.model.state_dict(), path)


def _train(
    factory: Factory, spec: TrialSpec, device: torch.device, on_step: OnStep, has_reward: bool
) -> Workload:
    fallbacks = fallbacks_for(factory, spec.settings.cell)
    with ExitStack() as stack:
        stack.enter_context(tf32.flags_restored())
        workload = call_factory(factory, spec, device)
        if isinstance(workload, FrameworkWorkload):
            loop = OwnLoop(workload, spec, device, fallbacks)
            stack.enter_context(loop.placed())
            _fit(loop, on_step, has_reward)
        else:
            assembly = stack.enter_context(ready(workload, spec, device, fallbacks))
            _take_steps(assembly, on_step, has_reward)
        model = workload.model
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
    return workload


def _fit(loop: OwnLoop, on_step: OnStep, has_reward: bool) -> None:
    workload = loop.workload
    with loop.tapped() as tap, closing(GuardedJob(tap, None, {})) as job:
        job.model = workload.model
        job.has_reward = has_reward
        job.on_step = lambda step, loss: on_step(step, loss, workload)
        tap.listener = job
        workload.loop.fit(tap, loop.spec, is_trial=False)


def _take_steps(assembly: Assembly, on_step: OnStep, has_reward: bool) -> None:
    workload = assembly.workload
    guard = Guard(workload.model, assembly.optimizers, scheduler=workload.scheduler, rewind=True)
    if has_reward:
        guard._judge.allow_rise()
    stepper = Stepper(assembly)
    batches = assembly.steps(workload, assembly.spec.seed)
    for step in range(1, assembly.spec.steps + 1):
        stepper.steps = step - 1
        stepper.steps_undone = sum(each.steps_lost for each in guard.rewinds)
        try:
            loss = stepper.step(next(batches), spread=False)["loss"]
        except NonFinite:
            guard.step(math.nan)  # it goes back, or raises
            scale = stepper.scale
            stepper = Stepper(assembly)
            stepper.scale = scale
            continue
        assembly.schedule.advance(loss)
        if stepper.is_skipped:
            if broke := guard._judge.see(None):  # so that it counts the step
                raise broke
            continue
        if stepper.overflowed:  # the update was skipped
            workload.model.zero_grad()
        guard.step(loss)
        on_step(step, loss, workload)
