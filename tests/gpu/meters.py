"""Count a device's memory, and the times that the host waits for it."""

import gc
import sys
import warnings
from contextlib import contextmanager

import torch


def second():
    return sys.modules["gpu.second_device"].meter


def allocated(device):
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else second().allocated


def peak_of(work, device):
    """The most bytes that `work` held at once."""
    gc.collect()
    before = allocated(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        # A trial resets the peak as it starts, which loses nothing.
        work()
        return torch.cuda.max_memory_allocated(device) - before
    second().peak = before
    work()
    return second().peak - before


@contextmanager
def counting_waits(device):
    """Gives a function that tells how many there have been."""
    if device.type != "cuda":
        yield lambda: second().waits
        return
    seen = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_: seen.append("synchroniz" in str(message))
            yield lambda: sum(seen)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def waits_per_step(run, device):
    """`run(on_step)` takes at least 20 steps. The first few set things up."""
    counts = {}
    with counting_waits(device) as waits:
        result = run(lambda step: counts.setdefault(step, waits()))
    assert result.outcome == "stable", result.detail
    return (counts[20] - counts[4]) / 16
