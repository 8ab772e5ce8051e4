"""A trial's memory: its peak, and letting go of it."""

import gc
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_last_trials_weights: list[weakref.ref[torch.Tensor]] = []


@contextmanager
def released() -> Iterator[None]:
    """Free the block's reference cycles, as a trainer and its model make, when it ends.

    Python collects by the number of objects, and does not see that one holds gigabytes. Freezing
    what was there before makes the collection quick.
    """
    earlier = list(_last_trials_weights)
    _last_trials_weights.clear()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        # A library may hold on to a model until it is given the next one. That model is frozen by
        # now, and cannot be thawed alone.
        if any(weight() is not None for weight in earlier):
            gc.unfreeze()
            gc.collect()
            gc.freeze()


def expect_release(weights: Iterable[torch.Tensor]) -> None:
    _last_trials_weights.extend(weakref.ref(each) for each in weights if each.requires_grad)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_mb(device: torch.device) -> float | None:
    """Torch's allocations on a GPU, and the whole worker's on a CPU."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / 2**20, 1)
    with suppress(OSError):  # only Linux tells
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return round(int(found[1]) / 2**10, 1)
    return None
