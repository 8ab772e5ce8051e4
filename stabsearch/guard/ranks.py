"""Agreement between the ranks of a user's job. With one process, each function is the identity.

It goes by the job's own process group. `instrument/ranks.py` goes by sockets that only a trial has.
"""

import atexit
import functools
import os
import time
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_AVAILABLE = dist.is_available()


def _is_distributed() -> bool:
    return _AVAILABLE and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def is_first() -> bool:
    if _is_distributed():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def mean(values: list[float], device: torch.device | None) -> list[float]:
    """Average each value over the ranks, so that every rank comes to the same verdict.

    `device` is the model's. A job need not make its GPU the current one, and NCCL needs it.
    """
    if not _is_distributed():
        return values
    shared = torch.tensor(values, dtype=torch.float64, device=_collective_device(device))
    dist.all_reduce(shared)
    _pause_at_exit()
    return (shared / dist.get_world_size()).tolist()


def on_any(is_so: bool, device: torch.device | None) -> bool:
    return mean([is_so], device)[0] > 0


def _collective_device(model: torch.device | None) -> torch.device:
    backend = str(dist.get_backend())
    if "gloo" in backend or "mpi" in backend:
        return torch.device("cpu")
    if model is not None and model.type != "cpu":
        return model
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def _pause_at_exit() -> None:
    """Let Gloo's thread free the last collective's tensor before Python shuts down.

    The thread needs the GIL for that, and aborts the process if it is too late to get it.
    Neither a barrier nor `destroy_process_group` prevents this.
    """
    atexit.register(time.sleep, 0.2)


def gather(value: T, device: torch.device | None) -> list[T]:
    if not _is_distributed():
        return [value]
    values = [value] * dist.get_world_size()
    device = _collective_device(device)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # objects go by the current
        dist.all_gather_object(values, value)
    _pause_at_exit()
    return values


def first_reason(reason: str | None, device: torch.device | None) -> str | None:
    """Return the reason of the lowest rank that has one."""
    if not _is_distributed():
        return reason
    reasons = enumerate(gather(reason, device))
    return next((f"{each} on rank {at}" for at, each in reasons if each), None)


def wait_for_all(device: torch.device | None) -> None:
    """Wait for every rank. A launcher kills the others when one exits, even as they write."""
    mean([0.0], device)
