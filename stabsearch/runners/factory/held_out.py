"""A trained model's loss on a fixed part of the held-out data."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult
from stabsearch.instrument import ranks
from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.randomness import borrowed_randomness
from stabsearch.instrument.readings import scalars_in
from stabsearch.judging.rewards import has_surrogate_loss
from stabsearch.runners.factory.assembly import Assembly
from stabsearch.runners.factory.data import MicroBatch, is_map_style, pass_size, steps_of
from stabsearch.runners.factory.layout import Layout
from stabsearch.runners.factory.stepper import Stepper

# Where only `evaluate` can judge a run, it is given this many batches.
JUDGING_BATCHES = 8


def held_out_losses(stepper: Stepper, result: TrialResult) -> list[float | None]:
    """Each held-out batch's loss; none where the loss says nothing of the model's quality."""
    workload = stepper.assembly.workload
    wanted = stepper.assembly.spec.validation
    is_telling = workload.evaluate is not None or not has_surrogate_loss(result)
    if workload.validation is None or not (wanted and is_telling):
        return []
    return _batch_losses(stepper, wanted)


def evaluations(stepper: Stepper) -> list[float]:
    """What `evaluate` gives for the same few batches in every run. NaN where it is not finite."""
    wanted = JUDGING_BATCHES, stepper.assembly.spec.settings.cell.batch_size
    return [math.nan if value is None else value for value in _batch_losses(stepper, wanted)]


def _batch_losses(stepper: Stepper, wanted: tuple[int, int]) -> list[float | None]:
    """Each batch's loss, scaled by its size so that their plain mean is that of the samples."""
    workload = stepper.assembly.workload
    losses = []
    sizes = []
    with _evaluating(workload.model):
        for loss, size in _losses(stepper, *wanted):
            losses.append(loss)
            sizes.append(size)
            if sum(sizes) >= math.prod(wanted):
                break
    scaled = (
        loss * size * len(sizes) / sum(sizes) for loss, size in zip(losses, sizes, strict=True)
    )
    return [float(f"{loss:.7g}") if math.isfinite(loss) else None for loss in scaled]


def try_held_out(stepper: Stepper) -> int:
    """Evaluate one batch, raising what a trial would. Gives a ready batch's size, or 1."""
    workload = stepper.assembly.workload
    wanted = stepper.assembly.spec.validation
    if workload.validation is None or not wanted:
        return 1
    with _evaluating(workload.model):
        if not (first := next(_losses(stepper, *wanted), None)):
            raise StabsearchError("`validation` is empty. Give it samples, or leave it out.")
    return first[1] if _is_batched(workload.validation) else 1


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Evaluate under one seed, so that a shuffled loader or a noisy loss treats runs alike."""
    with ranks.together(), borrowed_randomness(0), evaluation_mode(model), uncompiled():
        yield


def _losses(stepper: Stepper, count: int, size: int) -> Iterator[tuple[float, int]]:
    """The loss and the samples of one batch on every rank, for as long as each has one."""
    batches = _batches(stepper.assembly, count, size)
    while True:
        own = next(batches, None)
        if not all(ranks.gather(own is not None)):
            return
        assert own
        batch, counts = own
        parts = ranks.gather((_loss(stepper, batch), batch.size if counts else 0))
        total = sum(samples for _, samples in parts)
        yield sum(loss * (samples / total) for loss, samples in parts if samples), total


def _is_batched(source: Any) -> bool:
    return isinstance(source, DataLoader) or (callable(source) and not is_map_style(source))


def _batches(assembly: Assembly, count: int, size: int) -> Iterator[tuple[MicroBatch, bool]]:
    """This rank's held-out batches, each with whether it counts."""
    workload = assembly.workload
    source = workload.validation
    size = min(size, (workload.micro_batch_size or size) * ranks.world_size())
    if _is_batched(source):
        loader = source() if callable(source) else source
        trained = assembly.spec.settings.cell.batch_size
        layout = Layout(
            workload, {trained // ranks.world_size(), pass_size(workload, trained)}, strict=False
        )
        layout.read_from(loader)
        return (
            (MicroBatch(batch, layout.count(batch) or size), counts)
            for batch, counts in _dealt(loader)
        )
    if not is_map_style(source):
        source = list(itertools.islice(source, count * size))
    samples = replace(workload, data=source, batches=None, drop_last=False, micro_batch_size=None)
    whole = max(1, len(source) // size if workload.drop_last else math.ceil(len(source) / size))
    steps = itertools.islice(steps_of(samples, size, 0), whole if len(source) else 0)
    return ((batch, True) for (batch,) in steps)


def _dealt(loader: Any) -> Iterator[tuple[Any, bool]]:
    """Deal a loader's batches to the ranks. One that is left without still runs a pass."""
    is_split = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    own, count = (0, 1) if is_split else (ranks.rank(), ranks.world_size())
    batches = (batch for batch in _shuffled(loader))
    while turn := list(itertools.islice(batches, count)):
        yield turn[own % len(turn)], own < len(turn)


def _shuffled(loader: Any) -> Any:
    """Shuffle a loader that is in order, since held-out data is often sorted by its label."""
    in_order = type(loader) is DataLoader and type(loader.sampler) is SequentialSampler
    if not (in_order and loader.batch_size):
        return loader
    options = {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    return DataLoader(loader.dataset, loader.batch_size, shuffle=True, **options)


def _loss(stepper: Stepper, batch: MicroBatch) -> float:
    try:
        with ranks.together(), torch.no_grad():
            return _evaluate(stepper, batch)
    except Exception:  # a physics loss differentiates inside its forward pass
        return _evaluate(stepper, batch)


def _evaluate(stepper: Stepper, batch: MicroBatch) -> float:
    assembly = stepper.assembly
    if assembly.workload.evaluate is None:
        return float(stepper.loss_of(batch).detach())
    stepper.count_pass(batch)
    with stepper.outside_training(), assembly.precision.autocast():
        value = assembly.workload.evaluate(assembly.workload.model, assembly.place(batch.batch))
    return float(scalars_in(value)["loss"].detach())


@contextmanager
def evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
