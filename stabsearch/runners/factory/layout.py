"""Find the samples in ready batches, to count them and to cut a batch into parts."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from numbers import Number
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader, default_collate

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument.randomness import borrowed_randomness
from stabsearch.runners.factory.workload import Workload

# A list of up to this many tensors is more likely a batch's fields than its samples.
MAX_FIELDS = 7
_SET_BATCH_DIM = (
    "Set `Workload(batch_dim=0)` if samples come first, or `batch_dim=1` if time does. Or pass "
    "samples as `data`, with a `collate`."
)
_NOT_CUT = "Have `batches` yield micro-batches, or pass samples as `data`, with a `collate`."


class Layout:
    """Where one source's batches hold their samples: in a list, or along a first or second axis.

    It is learnt from the first batch and kept, so an epoch's short last batch is read alike.
    """

    def __init__(self, workload: Workload, expected: Collection[int], *, strict: bool) -> None:
        """`expected` are the sizes that were asked for. If `strict`, it never guesses."""
        self._workload = workload
        self._expected = expected
        self._strict = strict
        self._batch_dim = workload.batch_dim
        self._loader: Any = None
        # By the name of each field that has been seen to hold samples: their axis.
        self._axes: dict[str, int] = {}
        # The latest value of each field that holds none.
        self._shared: dict[str, Any] = {}
        # Where the count rests on the source having the size that was asked for: the count if not.
        self.size_if_fixed: int | None = None

    def read_from(self, source: Any) -> None:
        """Learn from the source, if it is a DataLoader, how many samples its batches have."""
        if isinstance(source, DataLoader) and source.batch_size:
            self._loader = source
            if source.collate_fn is default_collate:
                self._batch_dim = 0

    def count(self, batch: Any) -> int | None:
        """The number of samples, or None if nothing in the batch shows it."""
        known = Counter(
            _lengths(field)[self._axes[name]]
            for name, field in self._fields(batch, None)
            if self._axes.get(name, 2) < len(_lengths(field))
        )
        if known:
            return known.most_common(1)[0][0]
        size = self._loaders_size(batch) or self._likeliest_size(batch)
        if size is None and self._strict:
            raise StabsearchError(
                f"The samples in a {type(batch).__name__} cannot be counted, as `micro_batch_size` "
                "needs. Pass a DataLoader as `batches`, or samples as `data`, with a `collate`."
            )
        if size and not self._learn(batch, size) and self._loader:
            self._learn_from_a_small_batch(2 if size == 3 else 3)
        return size

    def take(self, batch: Any, size: int, rows: Sequence[int]) -> Any:
        """The batch with only some of its `size` samples."""
        self._learn(batch, size)

        def cut(name: str, field: Any) -> Any:
            if name not in self._axes and size not in _lengths(field):
                return field
            if name not in self._axes:
                raise StabsearchError(
                    f"{name} has two axes of length {size}, and either may be the samples'. "
                    + _SET_BATCH_DIM
                )
            if _lengths(field)[self._axes[name] :][:1] != (size,):
                raise _cannot_cut(name, size)
            return _rows_of(field, self._axes[name], list(rows))

        return self._mapped(cut, batch, size, "batch")

    def split(self, batch: Any, size: int, spans: Sequence[range]) -> list[Any]:
        """The parts of a batch. Each gets all of a field without samples, so it must not vary."""
        for name, field in self._fields(batch, size):
            if size in _lengths(field) or _is_scalar(field):
                continue
            is_array = isinstance(field, torch.Tensor | np.ndarray)
            if not (is_array and _are_equal(self._shared.setdefault(name, field), field)):
                raise _cannot_cut(name, size)
        return [self.take(batch, size, span) for span in spans]

    def _loaders_size(self, batch: Any) -> int | None:
        if self._loader is None:
            return None
        size: int = self._loader.batch_size
        if _share(batch, size):
            return size
        # An epoch's last batch has fewer, `collate` may drop some, and an item may be a batch.
        shown = (each for each in self._sizes(batch) if each > 1 and _share(batch, each) == 1)
        return None if size == 1 or any(each < size for each in shown) else size

    def _likeliest_size(self, batch: Any) -> int | None:
        """The length that most fields share. Of several, the one that was asked for."""
        shares = {size: _share(batch, size) for size in self._sizes(batch)}
        if not shares:
            return None
        first = next(iter(shares))
        most = max(each or 0.0 for each in shares.values())
        best = [size for size, share in shares.items() if share == most]
        if first in self._expected and not any(size in self._expected for size in best):
            best.insert(0, first)
        asked = [size for size in best if size in self._expected]
        size = (asked or best)[0]
        listed = _list_lengths(batch)
        if size in listed:
            return size
        best = [each for each in best if each not in listed]
        if len(best) == 1 or self._batch_dim is not None:
            return size
        time_major = self._has_time_major_layer()
        if len(asked) == 1 and (size != best[0]) == time_major:
            return size
        if self._strict or (time_major and not asked):
            raise StabsearchError(
                f"A batch may hold {best[0]} samples or {best[1]}: its shapes do not tell. "
                + _SET_BATCH_DIM
            )
        self.size_if_fixed = best[0]
        return size

    def _sizes(self, value: Any, *, nested: bool = False) -> Iterator[int]:
        """The numbers of samples that a batch could have, the most usual reading first."""
        parts = _parts(value)
        if parts is None:
            lengths = _lengths(value)
            if self._batch_dim is not None and len(lengths) == 2:
                lengths = (lengths[self._batch_dim],)
            yield from filter(None, lengths)
            return
        if _lists_samples(value):
            yield len(value)
            parts = {0: value[0]}
        for part in parts.values():
            yield from self._sizes(part, nested=True)
        # A batch that is a few tensors is its fields, as (inputs, targets) is.
        if _is_uniform(value) and (nested or not isinstance(value[0], torch.Tensor | np.ndarray)):
            yield len(value)

    def _has_time_major_layer(self) -> bool:
        layers = self._workload.model.modules()
        return any(getattr(layer, "batch_first", None) is False for layer in layers)

    def _learn(self, batch: Any, size: int) -> bool:
        """Note each new field's axis. Gives False if some field has two that would do."""
        is_clear = True
        for name, field in self._fields(batch, size):
            axes = [axis for axis, length in enumerate(_lengths(field)) if length == size]
            if len(axes) == 1:
                self._axes.setdefault(name, axes[0])
            elif axes and self._batch_dim is not None:
                self._axes.setdefault(name, self._batch_dim)
            elif axes and name not in self._axes:
                is_clear = False
        return is_clear

    def _learn_from_a_small_batch(self, size: int) -> None:
        with suppress(Exception), borrowed_randomness(0):  # a stream's samples have no index
            samples = [self._loader.dataset[index] for index in range(size)]
            self._learn(self._loader.collate_fn(samples), size)

    def _fields(self, value: Any, size: int | None, name: str = "batch") -> list[tuple[str, Any]]:
        """Each field of a batch, with the expression that reaches it."""
        parts = self._inner_fields(name, value, size)
        if parts is None:
            return [(name, value)]
        found = []
        for key, part in parts.items():
            found += self._fields(part, size, f"{name}[{key!r}]")
        return found

    def _mapped(self, change: Callable[[str, Any], Any], value: Any, size: int, name: str) -> Any:
        if (parts := self._inner_fields(name, value, size)) is None:
            return change(name, value)
        changed = {
            key: self._mapped(change, part, size, f"{name}[{key!r}]") for key, part in parts.items()
        }
        return _rebuilt(value, changed)

    def _inner_fields(self, name: str, value: Any, size: int | None) -> dict[Any, Any] | None:
        """A container's parts. None for a field, such as a tensor or a list of samples."""
        if name in self._axes:
            return None
        if _is_uniform(value) and len(value) == size:
            holds_fields = all(_share(item, len(value)) == 1 for item in value)
            if _lists_samples(value) or not holds_fields:
                return None
        return _parts(value)


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same class with these parts: a tokenizer's is read by attribute."""
    if hasattr(container, "_fields"):
        return type(container)(*parts.values())
    if isinstance(container, list | tuple):
        return type(container)(parts.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    changed = copy.copy(container)
    for key, part in parts.items():
        if isinstance(changed, MutableMapping):
            changed[key] = part
        else:
            object.__setattr__(changed, key, part)
    return changed


def _lengths(field: Any) -> tuple[int, ...]:
    """The lengths of the axes that could be the samples'."""
    if isinstance(field, PackedSequence):
        return (int(field.batch_sizes[0]),)
    if isinstance(field, torch.Tensor) and field.is_nested:
        return (field.size(0),)
    if isinstance(field, torch.Tensor | np.ndarray):
        return tuple(field.shape[:2])
    return (len(field),) if type(field) in (list, tuple) else ()


def _share(value: Any, size: int) -> float | None:
    """The share of the fields that could hold `size` samples, or None if none has a length."""
    if _is_uniform(value) and len(value) == size:
        return 1.0
    if (parts := _parts(value)) is None:
        return float(size in lengths) if (lengths := _lengths(value)) else None
    shares = [share for part in parts.values() if (share := _share(part, size)) is not None]
    if shares:
        return fmean(shares)
    return 0.0 if _lists_samples(value) else None


def _is_uniform(value: Any) -> bool:
    """Whether it is a list of like items, as samples are."""
    if type(value) not in (list, tuple):
        return False
    kinds = {
        "scalar" if _is_scalar(item) else (type(item), getattr(item, "ndim", None))
        for item in value
        if item is not None
    }
    return len(kinds) == 1


def _lists_samples(value: Any) -> bool:
    """Whether it is a list that is too long to be a batch's fields, or one of colour images."""
    if not _is_uniform(value):
        return False
    are_images = all(getattr(item, "ndim", None) == 3 and len(item) == 3 for item in value)
    return are_images or len(value) > MAX_FIELDS


def _list_lengths(value: Any) -> set[int]:
    if _lists_samples(value):
        return {len(value)}
    return set().union(*map(_list_lengths, (_parts(value) or {}).values()))


def _is_scalar(field: Any) -> bool:
    return field is None or isinstance(field, Number | str) or getattr(field, "ndim", None) == 0


def _are_equal(one: Any, other: Any) -> bool:
    return one is other or (one.shape == other.shape and bool((one == other).all()))


def _rows_of(field: Any, axis: int, rows: list[int]) -> Any:
    if isinstance(field, PackedSequence):
        sequences = unpack_sequence(field)
        return pack_sequence([sequences[row] for row in rows], enforce_sorted=False)
    if isinstance(field, list | tuple):
        return type(field)(field[row] for row in rows)
    return field[:, rows] if axis else field[rows]


def _cannot_cut(name: str, size: int) -> StabsearchError:
    return StabsearchError(
        f"`micro_batch_size` cannot cut {name}: it has no row for each of the batch's {size} "
        f"samples, and is not the same tensor in every batch. {_NOT_CUT}"
    )
