"""Describe a failing batch and its bad samples: their indices, their files and their values."""

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from stabsearch.core.worker_reports import BadBatch
from stabsearch.diagnosis.worker.indices import located, users_indices
from stabsearch.instrument.tensors import named_tensors
from stabsearch.runners.factory.data import MicroBatch

MAX_SAVED_BYTES = 256 * 2**20


def samples_and_files(data: Any, positions: Iterable[int]) -> tuple[list[int], list[str]]:
    """The user's indices of the samples at these positions, in order, and their files."""
    positions = list(positions)
    by_index = sorted(dict(zip(users_indices(data, positions), positions, strict=True)).items())
    files = (_file_name(*located(data, position)) for _, position in by_index)
    return [index for index, _ in by_index], list(filter(None, files))


def _file_name(data: Any, index: int) -> str | None:
    """A sample's file, from whichever of the data set's lists holds one for each sample."""
    if not hasattr(data, "__len__"):
        return None
    lists = [data] if isinstance(data, list) else getattr(data, "__dict__", {}).values()
    for values in lists:
        if isinstance(values, list | tuple | np.ndarray) and len(values) == len(data):
            entry = values[index]
            parts = list(entry.values()) if isinstance(entry, Mapping) else entry
            for part in parts if isinstance(parts, list | tuple) else [parts]:
                name = os.fspath(part) if isinstance(part, str | os.PathLike) else ""
                if isinstance(name, str) and _looks_like_a_file(name):
                    return name
    return None


def _looks_like_a_file(name: str) -> bool:
    stem, dot, suffix = name.rpartition(".")
    return bool(stem and dot) and suffix.isalnum() and len(suffix) <= 5 and "\n" not in name


def _archive(data: Any, micro_batch: MicroBatch) -> bytes | None:
    """The batch as an .npz file, which opens without running a pickle."""
    arrays: dict[str, Any] = {
        name: (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in named_tensors(micro_batch.batch)
        if tensor.layout is torch.strided
    }
    if sum(array.nbytes for array in arrays.values()) > MAX_SAVED_BYTES:
        return None
    if micro_batch.samples is not None:
        arrays["samples"] = np.array(users_indices(data, micro_batch.samples))
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def bad_batch(data: Any, micro_batch: MicroBatch, rows: list[int] | None) -> BadBatch:
    """Describe a failing batch. `rows` is None where it takes the whole batch to fail."""
    bad = rows if rows is not None else range(micro_batch.size)
    indices = micro_batch.samples or ()
    samples, files = samples_and_files(data, [indices[row] for row in bad] if indices else [])
    return BadBatch(
        size=micro_batch.size,
        rows=list(bad),
        whole=rows is None,
        indices=tuple(indices),
        samples=samples,
        files=files,
        archive=_archive(data, micro_batch),
    )
