"""Turn a workload's data into the micro-batches of each step."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from stabsearch.core.batching import groups_in
from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import ranks
from stabsearch.runners.factory.layout import Layout
from stabsearch.runners.factory.workload import Workload

SHUFFLE_BUFFER = 1024


@dataclass(frozen=True)
class MicroBatch:
    batch: Any
    size: int
    # Indices into `data`; ready batches have none.
    samples: Sequence[int] | None = None
    # The samples as they were collated, so that a part of the batch can be collated again.
    items: Sequence[Any] | None = None
    # Of a ready batch, to the same end.
    layout: Layout | None = None


def is_map_style(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset)


def steps_of(
    workload: Workload, batch_size: int, seed: int, taken: int = 0
) -> Iterator[list[MicroBatch]]:
    """An endless supply of steps: this rank's part of each `batch_size` samples.

    Samples go on from where `taken` steps left their order. Ready batches are in the user's own.
    """
    if workload.data is None:
        return _from_ready(workload, batch_size // ranks.world_size())
    return _from_samples(workload, batch_size, seed, taken)


def pass_size(workload: Workload, batch_size: int) -> int:
    """The samples in one rank's forward pass."""
    return workload.micro_batch_size or batch_size // ranks.world_size()


def fetch(workload: Workload, indices: Sequence[int]) -> MicroBatch:
    """One batch of a map-style data set."""
    data = workload.data
    if type(data) is TensorDataset and workload.collate is None:
        rows = torch.from_numpy(np.array(indices))  # far quicker than one sample at a time
        fields = [tensor.index_select(0, rows.to(tensor.device)) for tensor in data.tensors]
        return MicroBatch(fields, len(indices), indices)
    several = getattr(data, "__getitems__", None)
    samples = several(list(indices)) if several else [data[index] for index in indices]
    return collated(workload, samples, indices)


def collated(workload: Workload, samples: list[Any], indices: Sequence[int]) -> MicroBatch:
    return MicroBatch(
        (workload.collate or default_collate)(samples), len(indices), indices, samples
    )


def _from_samples(
    workload: Workload, batch_size: int, seed: int, taken: int
) -> Iterator[list[MicroBatch]]:
    data = workload.data
    generator = torch.Generator().manual_seed(seed)
    micro = workload.micro_batch_size or batch_size
    indexed = is_map_style(data)
    for epoch in itertools.count():
        if indexed:
            order = torch.randperm(len(data), generator=generator).numpy()
            starts = range(0, len(order), batch_size)
            batches: Iterable[list[Any]] = (order[at : at + batch_size].tolist() for at in starts)
        else:
            batches = _chunks(_shuffled(enumerate(data), random.Random(seed + epoch)), batch_size)
        served = False
        for chosen in batches:
            if workload.drop_last and len(chosen) < batch_size:
                break
            served = True
            if taken:
                taken -= 1
                continue
            yield [
                fetch(workload, part)
                if indexed
                else collated(workload, [item for _, item in part], [index for index, _ in part])
                for part in _chunks(_own_part(chosen), micro)
            ]
        if not served and epoch:
            raise StabsearchError(
                "`data` ran out and cannot be started again. Pass a list, a Dataset or another "
                "object that can be iterated more than once, not a generator."
            )
        if not served:
            short = f" of {batch_size} (drop_last is set)" if workload.drop_last else ""
            raise StabsearchError(f"`data` has too few samples for one batch{short}.")


def _own_part(samples: list[Any]) -> list[Any]:
    """This rank's samples. A short last batch repeats some, as in DistributedSampler."""
    count = ranks.world_size()
    if count == 1:
        return samples
    padded = groups_in(len(samples), count) * count
    return list(itertools.islice(itertools.cycle(samples), ranks.rank(), padded, count))


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _shuffled(items: Iterator[Any], rng: random.Random) -> Iterator[Any]:
    buffer = list(itertools.islice(items, SHUFFLE_BUFFER))
    for item in items:
        slot = rng.randrange(len(buffer))
        yield buffer[slot]
        buffer[slot] = item
    rng.shuffle(buffer)
    yield from buffer


def _endless(batches: Any, layout: Layout) -> Iterator[Any]:
    served = 0
    while True:
        before = served
        source = batches if isinstance(batches, Iterable) or not callable(batches) else batches()
        layout.read_from(source)
        for batch in source:
            served += 1
            yield batch
        if served == before == 0:
            raise StabsearchError(
                "`batches` is empty. If it is a generator kept between trials, make it in the "
                "factory."
            )
        if served == before:
            raise StabsearchError(
                f"`batches` ended after {served} batches and cannot be started again. Pass a "
                "DataLoader, a list, or a function that returns a new iterator."
            )


def _from_ready(workload: Workload, batch_size: int) -> Iterator[list[MicroBatch]]:
    """Steps from ready batches. Whole ones may be split, and micro-batches gathered."""
    micro = workload.micro_batch_size
    layout = Layout(workload, {batch_size, micro or batch_size}, strict=micro is not None)
    batches = (
        MicroBatch(batch, layout.count(batch) or batch_size, layout=layout)
        for batch in _endless(workload.batches, layout)
    )
    first = next(batches)
    gathered = 1
    if micro is not None and first.size <= micro and first.size < batch_size:
        gathered, left = divmod(batch_size, first.size)
        if left:
            raise StabsearchError(
                f"`batches` yields micro-batches of {first.size} samples, and a batch of "
                f"{batch_size} is not a multiple of that. Change one of them, or yield whole "
                "batches."
            )
    for step in _chunks(itertools.chain([first], batches), gathered):
        yield [part for each in step for part in _cut(each, layout, micro or each.size)]


def _cut(whole: MicroBatch, layout: Layout, micro: int) -> list[MicroBatch]:
    if whole.size <= micro:
        return [whole]
    spans = [range(start, min(whole.size, start + micro)) for start in range(0, whole.size, micro)]
    parts = zip(layout.split(whole.batch, whole.size, spans), spans, strict=True)
    return [MicroBatch(part, len(span), layout=layout) for part, span in parts]
