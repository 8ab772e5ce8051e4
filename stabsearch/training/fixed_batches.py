"""Losses of the same batches, with the same dropout and noise, so that two passes can be compared.

All of it comes after a run's last step. A pass before the first would change the run, wherever a
model or a loss keeps state.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch

from stabsearch.training import ranks
from stabsearch.training.data import MicroBatch
from stabsearch.training.head import input_ablated
from stabsearch.training.hooks import uncompiled
from stabsearch.training.randomness import borrowed_randomness, seed_of_rank
from stabsearch.training.stepper import Stepper

FIXED_BATCHES = 8
# The ablation's effect is large where there is one, so it takes fewer.
ABLATED_SAMPLES, ABLATED_BATCHES = 32, 4


def draw(steps: Iterator[list[MicroBatch]], count: int) -> list[MicroBatch]:
    with ranks.together():
        return [micro_batches[0] for micro_batches in itertools.islice(steps, count)]


def ablated_count(batch_size: int) -> int:
    return min(ABLATED_BATCHES, math.ceil(ABLATED_SAMPLES / batch_size))


def losses_of(
    stepper: Stepper, batches: Sequence[MicroBatch], ablated: torch.nn.Module | None = None
) -> list[float]:
    """NaN for a batch that cannot be run: the trial went well, and can be judged without it."""
    losses, fired = [], list[bool]()
    for seed, batch in enumerate(batches, stepper.assembly.spec.seed):
        with nullcontext() if ablated is None else input_ablated(ablated, batch.size, fired):
            loss = loss_of(stepper, batch, seed, gradients=False)
            # A gradient penalty, or a physics loss, differentiates inside its forward pass.
            losses.append(
                loss_of(stepper, batch, seed, gradients=True) if math.isnan(loss) else loss
            )
    return losses if ablated is None or all(ranks.gather(bool(fired))) else [math.nan] * len(losses)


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
