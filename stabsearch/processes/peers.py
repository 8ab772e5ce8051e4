"""Small messages between the processes of one trial, by way of rank 0.

They bypass torch's collectives, so they never wait for a GPU, and a rank that has raised can still
tell the others.
"""

import hmac
import itertools
import pickle
import selectors
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

LOOPBACK = "127.0.0.1"
SIGNATURE_BYTES = 32
# Connections that have yet to say who they are. Beyond this many, the oldest is dropped.
MAX_STRANGERS = 256
# Each rank has a link to rank 0 for each of these.
_PURPOSES = ("gather", "store")


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """A process's place among the ranks, and where rank 0 listens."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    host: str
    # Messages are pickles, so each is signed with this.
    key: bytes
    # Rank 0 chooses it.
    port: int = 0
    # Rank 0's own, which is removed when it ends.
    folder: Path | None = None


class Link:
    """A connection whose messages cannot be forged, changed or repeated without the key."""

    def __init__(self, connected: socket.socket, key: bytes, name: str, *, at_rank_0: bool) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = Connection(connected.detach())
        self._key = key
        # Each signature covers the link, the direction and the message's number.
        self._outgoing = (f"{name} {at_rank_0} {number}" for number in itertools.count())
        self._incoming = (f"{name} {not at_rank_0} {number}" for number in itertools.count())

    def send(self, value: Any) -> None:
        # Not the connection's own pickler, which would put tensors in shared memory.
        message = cloudpickle.dumps(value)
        signature = _signature(self._key, next(self._outgoing), message)
        try:
            self._connection.send_bytes(signature + message)
        except ConnectionError:
            raise EOFError from None

    def receive(self, deadline: float | None = None) -> Any:
        """It raises TimeoutError, or EOFError if the other end is gone or is not to be trusted."""
        timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not self._connection.poll(timeout):
            raise TimeoutError
        try:
            signed = self._connection.recv_bytes()
        except OSError:
            raise EOFError from None
        signature = signed[:SIGNATURE_BYTES]
        message = signed[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, _signature(self._key, next(self._incoming), message)):
            print("A message between the ranks had a wrong signature.", file=sys.stderr)
            raise EOFError
        return pickle.loads(message)


class Peers:
    def __init__(self, rendezvous: Rendezvous, on_listening: Callable[[Rendezvous], None]) -> None:
        """Rank 0 tells `on_listening` its port. Returns once every rank has connected."""
        self.rendezvous = rendezvous
        ranks = [rendezvous.rank] if rendezvous.rank else range(1, rendezvous.world_size)
        names = [f"{purpose} {rank}" for purpose in _PURPOSES for rank in ranks]
        if rendezvous.rank:
            links = [_connect(rendezvous, name) for name in names]
        else:
            with socket.create_server((rendezvous.host, rendezvous.port)) as server:
                self.rendezvous = replace(rendezvous, port=server.getsockname()[1])
                on_listening(self.rendezvous)
                admitted = _admit(server, rendezvous.key, names)
            links = [admitted[name] for name in names]
        self._links = links[: len(ranks)]
        self.store_links = links[len(ranks) :]

    def all_gather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's value, in order. It raises TimeoutError, or EOFError if a rank is gone."""
        deadline = None if timeout is None else time.monotonic() + timeout
        own = cloudpickle.dumps(value)
        if self.rendezvous.rank:
            self._links[0].send(own)
            pickles = self._links[0].receive(deadline)
        else:
            pickles = [own, *(link.receive(deadline) for link in self._links)]
            for link in self._links:
                link.send(pickles)
        return list(map(pickle.loads, pickles))


def _connect(rendezvous: Rendezvous, name: str) -> Link:
    connected = socket.create_connection((rendezvous.host, rendezvous.port))
    connected.sendall(_signature(rendezvous.key, name))
    return Link(connected, rendezvous.key, name, at_rank_0=False)


def _admit(server: socket.socket, key: bytes, names: Iterable[str]) -> dict[str, Link]:
    """Accept a connection that opens with the signature of each name, and wait for no other."""
    awaited = {_signature(key, name): name for name in names}
    admitted: dict[str, Link] = {}
    # What each has sent so far.
    strangers: dict[socket.socket, bytes] = {}
    server.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)

        def settle(stranger: socket.socket) -> None:
            selector.unregister(stranger)
            if name := awaited.pop(strangers.pop(stranger), None):
                admitted[name] = Link(stranger, key, name, at_rank_0=True)
            stranger.close()

        while awaited:
            ready = {event.fileobj for event, _ in selector.select()}
            for stranger in [each for each in strangers if each in ready]:
                chunk = b""
                with suppress(ConnectionError):
                    chunk = stranger.recv(SIGNATURE_BYTES - len(strangers[stranger]))
                strangers[stranger] += chunk
                if not chunk or len(strangers[stranger]) == SIGNATURE_BYTES:
                    settle(stranger)
            with suppress(BlockingIOError, ConnectionError):
                stranger = server.accept()[0]
                strangers[stranger] = b""
                selector.register(stranger, selectors.EVENT_READ)
            if len(strangers) > MAX_STRANGERS:
                settle(next(iter(strangers)))
        for stranger in list(strangers):
            settle(stranger)
    return admitted


def _signature(key: bytes, context: str, message: bytes = b"") -> bytes:
    return hmac.digest(key, context.encode() + b"\n" + message, "sha256")
