"""The worker processes that run one trial: one for each rank."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import IO

from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.patience import Patience
from stabsearch.executors.worker import Worker
from stabsearch.processes.peers import LOOPBACK, Rendezvous


def places(setup: WorkerSetup, nodes: Sequence[str], host: str) -> list[Rendezvous | None]:
    """Return each rank's rendezvous.

    `nodes` names each rank's machine, and `host` is the address of rank 0's.
    """
    if not setup.has_process_group:
        return [None]
    key = secrets.token_bytes(32)
    return [
        Rendezvous(
            rank=rank,
            world_size=len(nodes),
            local_rank=nodes[:rank].count(node),
            local_world_size=nodes.count(node),
            host=host if len(set(nodes)) > 1 else LOOPBACK,
            key=key,
        )
        for rank, node in enumerate(nodes)
    ]


def joint_result(results: Sequence[TrialResult | None]) -> TrialResult | None:
    """Return the ranks' result once all have ended, or one is lost and leaves the rest waiting."""
    ended = [result for result in results if result]
    if lost := [result for result in ended if result.worker_lost]:
        return lost[0]
    if len(ended) < len(results):
        return None
    peaks = [result.peak_memory_mb for result in ended if result.peak_memory_mb is not None]
    return replace(ended[0], peak_memory_mb=max(peaks, default=None))


class WorkerGroup:
    """The workers of one trial, on this machine."""

    def __init__(
        self, setup: WorkerSetup, environment: Mapping[str, str], log: IO[bytes], patience: Patience
    ) -> None:
        self._workers: list[Worker] = []
        self._results: dict[Worker, TrialResult | None] = {}
        for place in places(setup, ["here"] * setup.processes, LOOPBACK):
            if place and self._workers:
                place = replace(place, port=self._workers[0].port)
            self._workers.append(Worker(setup, environment, log, patience, rendezvous=place))

    @property
    def channels(self) -> list[Connection]:
        return [worker.channel for worker in self._workers if not self._results.get(worker)]

    @property
    def warm(self) -> bool:
        return self._workers[0].warm

    @property
    def step(self) -> int:
        return self._workers[0].step

    def is_usable(self) -> bool:
        usable = all(worker.is_usable() for worker in self._workers)
        if not usable:
            self.close()
        return usable

    def begin(self, spec: TrialSpec) -> None:
        self._results = dict.fromkeys(self._workers)
        for worker in self._workers:
            worker.begin(spec)

    def read(self) -> TrialResult | None:
        self._results = {worker: done or worker.read() for worker, done in self._results.items()}
        result = joint_result(list(self._results.values()))
        if result and result.worker_lost:
            self.close()
        return result

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
