"""Turn a workload's data into the micro-batches of each step."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from stabsearch.core.batching import groups_in
from stabsearch.core.errors import StabsearchError
from stabsearch.training import ranks
from stabsearch.training.tensors import count_samples, map_tensors
from stabsearch.training.workload import Workload

SHUFFLE_BUFFER = 1024


@dataclass(frozen=True)
class MicroBatch:
    batch: Any
    size: int
    # Indices into `data`; ready batches have none.
    samples: Sequence[int] | None = None
    # The samples as they were collated, so that a part of the batch can be collated again.
    items: Sequence[Any] | None = None


def is_map_style(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset)


def steps_of(workload: Workload, batch_size: int, seed: int) -> Iterator[list[MicroBatch]]:
    """An endless supply of steps: this rank's part of each `batch_size` samples."""
    if workload.data is None:
        own = batch_size // ranks.world_size()
        return _group_ready(_endless(workload.batches), own, workload.micro_batch_size)
    return _from_samples(workload, batch_size, seed)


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


def _from_samples(workload: Workload, batch_size: int, seed: int) -> Iterator[list[MicroBatch]]:
    data, generator = workload.data, torch.Generator().manual_seed(seed)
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
    """As in DistributedSampler, a short last batch repeats samples until the parts are equal."""
    if (count := ranks.world_size()) == 1:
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


def _endless(source: Any) -> Iterator[Any]:
    served = 0
    while True:
        before = served
        for batch in source if isinstance(source, Iterable) or not callable(source) else source():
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


def _group_ready(
    batches: Iterator[Any], batch_size: int, micro: int | None
) -> Iterator[list[MicroBatch]]:
    """With accumulation, a loader may yield whole batches to split, or micro-batches to gather."""
    gathering = None
    for batch in batches:
        size = count_samples(batch) or batch_size
        if gathering is None:
            gathering = micro is not None and size <= micro and size < batch_size
        if gathering:
            more = itertools.islice(batches, groups_in(batch_size, micro or 1) - 1)
            yield [MicroBatch(part, count_samples(part) or size) for part in [batch, *more]]
        elif micro is None or size <= micro:
            yield [MicroBatch(batch, size)]
        else:
            spans = [range(start, min(size, start + micro)) for start in range(0, size, micro)]
            yield [MicroBatch(take_rows(batch, size, span), len(span)) for span in spans]


def take_rows(batch: Any, size: int, rows: Sequence[int]) -> Any:
    """Some samples of a ready batch: the rows of whatever has one for each sample."""
    if isinstance(batch, PackedSequence):
        sequences = unpack_sequence(batch)
        return pack_sequence([sequences[row] for row in rows], enforce_sorted=False)
    if isinstance(batch, Mapping):
        # The class is kept, since a tokenizer's output is also read by attribute.
        taken = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            taken[key] = take_rows(value, size, rows)
        return taken
    if type(batch) in (list, tuple):
        if len(batch) == size and all(isinstance(item, str | int | float) for item in batch):
            return [batch[row] for row in rows]
        return type(batch)(take_rows(item, size, rows) for item in batch)

    def take(value: Any) -> Any:
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        return value[list(rows)] if is_array and value.ndim and len(value) == size else value

    return map_tensors(take, batch, take)
