"""Losses of the same batches, with the same dropout and noise, so that two passes can be compared.

All of it comes after a run's last step. A pass before the first would change the run, wherever a
model or a loss keeps state.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from statistics import fmean
from typing import Any

import torch

from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.instrument import ranks
from stabsearch.instrument.head import Change, ablated_count, others_mean
from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.randomness import borrowed_randomness, seed_of_rank
from stabsearch.judging.curves import read
from stabsearch.judging.rewards import has_surrogate_loss, rewards_of
from stabsearch.runners.factory.assembly import built
from stabsearch.runners.factory.data import MicroBatch, pass_size
from stabsearch.runners.factory.held_out import evaluations
from stabsearch.runners.factory.loading import Factory
from stabsearch.runners.factory.stepper import Stepper

FIXED_BATCHES = 8


def measure_trained(
    stepper: Stepper, steps: Iterator[list[MicroBatch]], result: TrialResult
) -> list[MicroBatch]:
    """How much the trained model owes to its input; and its loss, where the curve cannot tell.

    Gives the batches of that loss, for `measure_untrained`.
    """
    result.surrogate_loss = has_surrogate_loss(result)
    if result.surrogate_loss:
        return _evaluate_trained(stepper, steps, result)
    assembly = stepper.assembly
    head = stepper.head.module
    noisy = read(result).is_too_noisy
    size = pass_size(assembly.workload, assembly.spec.settings.cell.batch_size)
    ablated = 0 if any(ranks.gather(head is None)) else ablated_count(size * ranks.world_size())
    try:
        batches = draw(steps, FIXED_BATCHES if noisy else ablated)
    except (Exception, SystemExit):
        return []  # these lie beyond the trial
    intact = losses_of(stepper, batches)
    if pairs := finite_pairs(intact, losses_of(stepper, batches[:ablated], head)):
        result.input_gain = fmean(worse - loss for loss, worse in pairs)
    result.losses_after = intact if noisy else []
    return batches if noisy else []


def _evaluate_trained(
    stepper: Stepper, steps: Iterator[list[MicroBatch]], result: TrialResult
) -> list[MicroBatch]:
    """Score a run that has no reward by `evaluate`, in place of a loss that says nothing."""
    if stepper.assembly.workload.evaluate is None or rewards_of(result):
        return []
    try:
        batches = draw(steps, 1)
        result.losses_after = evaluations(stepper)
    except (Exception, SystemExit):
        return []
    return batches


def measure_untrained(
    factory: Factory,
    spec: TrialSpec,
    device: torch.device,
    batches: list[MicroBatch],
    result: TrialResult,
    on_step: Callable[[int], None],
) -> None:
    """Measure the untrained model. Its seed builds it again, which spares keeping a copy."""
    after = result.losses_after
    result.losses_after = []
    with (
        suppress(Exception, SystemExit),
        ranks.together(),
        built(factory, spec, device) as assembly,
    ):
        stepper = Stepper(assembly, on_pass=lambda: on_step(spec.steps))
        before = evaluations(stepper) if result.surrogate_loss else losses_of(stepper, batches)
        pairs = finite_pairs(before, after)
        result.extra_steps += stepper.extra_steps
        result.losses_before = [loss for loss, _ in pairs]
        result.losses_after = [loss for _, loss in pairs]


def draw(steps: Iterator[list[MicroBatch]], count: int) -> list[MicroBatch]:
    with ranks.together():
        return [micro_batches[0] for micro_batches in itertools.islice(steps, count)]


def losses_of(
    stepper: Stepper,
    batches: Sequence[MicroBatch],
    ablated: torch.nn.Module | None = None,
    change: Change = others_mean,
) -> list[float]:
    """Each batch's loss, with `change` applied to the output of the `ablated` layer.

    It is NaN for a batch that cannot be run: the trial went well, and can be judged without it.
    """
    has_ablated = False

    def ablate(size: int, module: torch.nn.Module, inputs: Any, output: Any) -> torch.Tensor:
        nonlocal has_ablated
        has_ablated = True
        return change(output, size)

    losses = []
    for seed, batch in enumerate(batches, stepper.assembly.spec.seed):
        with ExitStack() as stack:
            if ablated is not None:
                stack.enter_context(ablated.register_forward_hook(partial(ablate, batch.size)))
            loss = loss_of(stepper, batch, seed, gradients=False)
            # A gradient penalty, or a physics loss, differentiates inside its forward pass.
            if math.isnan(loss):
                loss = loss_of(stepper, batch, seed, gradients=True)
        losses.append(loss)
    if ablated is not None and not all(ranks.gather(has_ablated)):
        return [math.nan] * len(losses)
    return losses


def loss_of(stepper: Stepper, batch: MicroBatch, seed: int, *, gradients: bool) -> float:
    """The mean of the ranks' losses."""
    seed = seed_of_rank(seed, ranks.rank())
    try:
        with (
            ranks.together(),
            borrowed_randomness(seed),
            torch.set_grad_enabled(gradients),
            uncompiled(),
        ):
            return ranks.mean(float(stepper.loss_of(batch).detach()))
    except (Exception, SystemExit):
        return math.nan


def finite_pairs(one: Sequence[float], other: Sequence[float]) -> list[tuple[float, float]]:
    return [pair for pair in zip(one, other, strict=False) if all(map(math.isfinite, pair))]
