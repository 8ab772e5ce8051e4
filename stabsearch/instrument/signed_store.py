"""The store at which torch's ranks meet across nodes. A TCPStore would let anyone in."""

import threading
from contextlib import suppress
from functools import partialmethod
from typing import Any

import torch.distributed as dist

from stabsearch.processes.peers import Link, Peers

# Torch's own references do not keep a store's Python object alive.
_in_use: list[dist.Store] = []


def signed_store(peers: Peers) -> dist.Store:
    """Make the store. Rank 0 keeps the values, and the others reach them over their links."""
    if peers.rendezvous.rank:
        _in_use.append(_RemoteStore(peers.store_links[0]))
        return _in_use[-1]
    store = dist.HashStore()
    store.set_timeout(dist.constants.default_pg_timeout)
    for link in peers.store_links:
        threading.Thread(target=_serve, args=(store, link), daemon=True).start()
    return store


def _serve(store: dist.Store, link: Link) -> None:
    with suppress(EOFError):
        while True:
            method, arguments = link.receive()
            try:
                answer = getattr(store, method)(*arguments)
            except RuntimeError as error:
                answer = RuntimeError(str(error))
            link.send(answer)


class _RemoteStore(dist.Store):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._lock = threading.Lock()

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self._link.send((method, arguments))
            answer = self._link.receive()
        if isinstance(answer, RuntimeError):
            raise answer
        return answer

    def clone(self) -> dist.Store:
        return self


for _name in ("set", "get", "add", "check", "wait", "compare_set", "delete_key", "num_keys"):
    setattr(_RemoteStore, _name, partialmethod(_RemoteStore._call, _name))
# The names by which torch's C++ asks for these two.
for _name, _method in {"deleteKey": "delete_key", "getNumKeys": "num_keys"}.items():
    setattr(_RemoteStore, _name, partialmethod(_RemoteStore._call, _method))
