"""Run trials in worker processes on this machine."""

from dataclasses import replace
from multiprocessing.connection import wait

from stabsearch.core.trial import TrialSpec
from stabsearch.executors.base import Finished, WorkerSetup
from stabsearch.executors.devices import OneDevice, worker_environments
from stabsearch.executors.patience import Patience
from stabsearch.executors.worker_group import WorkerGroup


class LocalExecutor:
    def __init__(self, setup: WorkerSetup, workers: int | None) -> None:
        # A GPU that is named is the only one that its worker sees.
        self._setup = replace(setup, device=setup.device.partition(":")[0])
        self._environments = worker_environments(setup.device, workers, setup.ranks or 1)
        self._patience = Patience(setup.stall_seconds)
        self._device = OneDevice()
        self._workers: dict[int, WorkerGroup] = {}  # by slot
        self._tickets: dict[WorkerGroup, int] = {}
        self._fill_slots()

    @property
    def slots(self) -> int:
        return len(self._environments)

    @property
    def steps_in_flight(self) -> int:
        return sum(worker.step for worker in self._tickets)

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        self._fill_slots()
        idle = [each for each in self._workers.values() if each not in self._tickets]
        worker = max(idle, key=lambda each: each.warm)
        self._tickets[worker] = ticket
        worker.begin(spec)

    def collect(self, timeout: float) -> list[Finished]:
        wait([channel for worker in self._tickets for channel in worker.channels], timeout)
        finished = []
        for worker in list(self._tickets):
            if result := worker.read():
                self._device.check(result.device)
                finished.append(Finished(self._tickets.pop(worker), result))
        return finished

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._workers.clear()
        self._tickets.clear()

    def _fill_slots(self) -> None:
        for slot, environment in enumerate(self._environments):
            worker = self._workers.get(slot)
            if not (worker and (worker in self._tickets or worker.is_usable())):
                with self._setup.log_path.open("ab") as log:
                    self._workers[slot] = WorkerGroup(self._setup, environment, log, self._patience)
