"""The ranks of a trial, and how they agree. With one process, each function is the identity.

Whatever steers a trial is decided from gathered values, so that every rank takes the same path and
so enters the same collectives.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stabsearch.instrument.failures import Failure, SharedError, failure_of
from stabsearch.instrument.signed_store import signed_store
from stabsearch.processes.peers import LOOPBACK, Peers

T = TypeVar("T")

# How long a rank that has raised waits for the others. They may be stuck in a collective.
FAILURE_WAIT_SECONDS = 2.0
# A factory may make process groups each time that it is called, and each holds memory on a GPU.
MAX_LEAKED_GROUPS = 8

_peers: Peers | None = None
_out_of_step = False
_usual_groups = 0


class OutOfStep(BaseException):
    """The ranks can no longer communicate. It is no Exception, so that nothing swallows it."""


class Unanimous(Exception):
    """Raised by every rank at once, from values that they have gathered."""


def join(peers: Peers, device: torch.device) -> None:
    """Bring up torch's process group, in the environment that `torchrun` would give."""
    global _peers
    own = peers.rendezvous
    folder, port = peers.all_gather((own.folder, own.port))[0]
    store: dist.Store
    if own.host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(folder / "store"), own.world_size)
    else:
        store = signed_store(peers)
    names = ("rank", "world_size", "local_rank", "local_world_size")
    os.environ.update({name.upper(): str(getattr(own, name)) for name in names})
    os.environ.update(MASTER_ADDR=own.host, MASTER_PORT=str(port))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=own.rank, world_size=own.world_size)
    _peers = peers if own.world_size > 1 else None


def rank() -> int:
    return _peers.rendezvous.rank if _peers else 0


def world_size() -> int:
    return _peers.rendezvous.world_size if _peers else 1


def need_replacing() -> bool:
    """Whether the ranks must be restarted after this trial.

    Leaked groups cannot safely be destroyed, since torch's caches keep their meshes.
    """
    global _usual_groups
    if _peers is None:
        return False
    _usual_groups = _usual_groups or len(_groups())
    return _out_of_step or len(_groups()) > _usual_groups + MAX_LEAKED_GROUPS


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def gather(value: T) -> list[T]:
    """Every rank's value. If another rank has raised instead, so does this one."""
    if _peers is None:
        return [value]
    values, failure = _exchange(_peers, value, None)
    if failure:
        raise SharedError(failure)
    return values


def mean(value: float) -> float:
    return sum(gather(value)) / world_size()


def first(value: T | None) -> tuple[T | None, int | None]:
    """The lowest rank's value that is not None; and that rank, unless every rank has one."""
    found = [(each, at) for at, each in enumerate(gather(value)) if each is not None]
    if not found:
        return None, None
    return found[0] if len(found) < world_size() else (found[0][0], None)


@contextmanager
def together() -> Iterator[None]:
    """If one rank raises in the block, all raise the same `SharedError`."""
    if _out_of_step:
        raise OutOfStep
    try:
        yield
        gather(None)
    except (Exception, SystemExit) as error:
        if _peers is None or isinstance(error, Unanimous | SharedError):
            raise
        raise SharedError(_announce(_peers, failure_of(error))) from error


def _announce(peers: Peers, own: Failure) -> Failure:
    global _out_of_step
    if not (own.cuda_error or _out_of_step):
        with suppress(TimeoutError):
            return _exchange(peers, None, own)[1] or own
    _out_of_step = True
    return replace(own, rank=rank())


def _exchange(peers: Peers, value: Any, own: Failure | None) -> tuple[list[Any], Failure | None]:
    global _out_of_step
    if _out_of_step:
        raise OutOfStep
    collectives = sum(group._get_sequence_number_for_group() for group in _groups())
    try:
        heard = peers.all_gather((value, own, collectives), FAILURE_WAIT_SECONDS if own else None)
    except EOFError:
        # The dead rank's owner knows how it died, reports that, and ends this process.
        threading.Event().wait()
    values, failures, counts = zip(*heard, strict=True)
    failed = [at for at, failure in enumerate(failures) if failure]
    if not failed:
        return list(values), None
    # A collective that only some ranks have entered would pair up with the next trial's first.
    _out_of_step = len(set(counts)) > 1
    return [], replace(failures[failed[0]], rank=failed[0] if len(failed) < len(heard) else None)
