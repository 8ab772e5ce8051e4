"""Agreement between the ranks of a distributed job. With one process, each is the identity."""

import os

import torch
import torch.distributed as dist


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first() -> bool:
    if _is_distributed():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def mean(values: list[float]) -> list[float]:
    """Every rank gets the same numbers, so every rank comes to the same verdict."""
    if not _is_distributed():
        return values
    backend = str(dist.get_backend())
    on_cpu = "gloo" in backend or "mpi" in backend or not torch.cuda.is_available()
    shared = torch.tensor(values, dtype=torch.float64, device="cpu" if on_cpu else "cuda")
    dist.all_reduce(shared)
    return (shared / dist.get_world_size()).tolist()


def first_reason(reason: str | None) -> str | None:
    """The reason of the lowest rank that has one."""
    if not _is_distributed():
        return reason
    reasons: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(reasons, reason)
    return next((f"{each} on rank {rank}" for rank, each in enumerate(reasons) if each), None)


def wait_for_all() -> None:
    """A launcher kills the other ranks when one exits, perhaps before they have written."""
    mean([0.0])
