"""Small messages between the processes of one trial, by way of rank 0.

They bypass torch's collectives, so they never wait for a GPU, and a rank that has raised can still
tell the others.
"""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import cloudpickle

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """A process's place among the ranks, and where rank 0 listens."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    host: str
    # Messages are pickles, so only a process that knows the key is heard.
    key: bytes
    # Rank 0 chooses it.
    port: int = 0
    # Rank 0's own, which is removed when it ends.
    folder: Path | None = None


class Peers:
    def __init__(self, rendezvous: Rendezvous, on_listening: Callable[[Rendezvous], None]) -> None:
        """Rank 0 tells `on_listening` its port. Returns once every rank has connected."""
        self.rendezvous, address = rendezvous, (rendezvous.host, rendezvous.port)
        self._connections: list[Connection]
        if rendezvous.rank:
            self._connections = [Client(address, authkey=rendezvous.key)]
            self._connections[0].send(rendezvous.rank)
            return
        with Listener(address, backlog=rendezvous.world_size, authkey=rendezvous.key) as listener:
            self.rendezvous = replace(rendezvous, port=int(listener.address[1]))
            on_listening(self.rendezvous)
            others = [listener.accept() for _ in range(1, rendezvous.world_size)]
        self._connections = sorted(others, key=Connection.recv)

    def all_gather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's value, in order. It raises TimeoutError, or EOFError if a rank is gone."""
        deadline = None if timeout is None else time.monotonic() + timeout
        # Not `send` itself, whose pickler would put tensors in shared memory.
        own = cloudpickle.dumps(value)
        try:
            if self.rendezvous.rank:
                self._connections[0].send(own)
                pickles = _received(self._connections[0], deadline)
            else:
                pickles = [own, *(_received(each, deadline) for each in self._connections)]
                for connection in self._connections:
                    connection.send(pickles)
        except ConnectionError:
            raise EOFError from None
        return list(map(pickle.loads, pickles))


def _received(connection: Connection, deadline: float | None) -> Any:
    if deadline is not None and not connection.poll(max(0.0, deadline - time.monotonic())):
        raise TimeoutError
    return connection.recv()
