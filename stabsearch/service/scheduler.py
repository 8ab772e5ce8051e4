"""Start waiting sweeps in turn as room comes free, and record how they end."""

import fcntl
import logging
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from stabsearch.core.errors import StabsearchError, UnlikeTrials
from stabsearch.service.changes import has_new_trials
from stabsearch.service.gpus import GpuPool
from stabsearch.service.models import Sweep
from stabsearch.service.process import SweepProcess
from stabsearch.service.queue import Queue
from stabsearch.service.workloads import Workload

TICK_SECONDS = 0.2
# How often a sweep whose process is killed from outside is started again.
RESTARTS = 3
_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        queue: Queue,
        workloads: Mapping[str, Workload],
        gpus: GpuPool,
        parallel: int,
        lock_path: Path,
    ) -> None:
        self._queue = queue
        self._workloads = workloads
        self._gpus = gpus
        self._parallel = parallel
        self._lock = lock_path.open("ab")
        self._running: dict[str, SweepProcess] = {}
        self._kills = Counter[str]()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)
        self.trouble: str | None = None

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Interrupt the running sweeps, which the next server carries on with."""
        self._closing.set()
        self._thread.join()
        for process in self._running.values():
            process.stop()
        for process in self._running.values():
            process.close()
        self._lock.close()

    def _work(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            try:
                self._collect()
                if len(self._running) < self._parallel and self._earlier_sweeps_are_gone():
                    self._start_waiting()
                self.trouble = None
            except Exception as error:  # a full disk must not end the queue for good
                if self.trouble != repr(error):
                    _log.exception("The queue cannot advance.")
                self.trouble = repr(error)

    def _earlier_sweeps_are_gone(self) -> bool:
        """Whether a killed server's sweeps have ended, and so freed their folders and GPUs."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _collect(self) -> None:
        for id, process in list(self._running.items()):
            if process.wait(0) is not None:
                if not process.stopped:
                    self._record(id, process)
                self._running.pop(id).close()
                self._gpus.give_back(process.gpus)
            elif self._queue.get(id).state != "running":
                process.stop()
            else:
                self._hold_to_limits(id, process)

    def _hold_to_limits(self, id: str, process: SweepProcess) -> None:
        try:
            process.check_limits()
        except StabsearchError as error:
            self._queue.fail(id, str(error))
            process.stop()

    def _record(self, id: str, process: SweepProcess) -> None:
        kills = self._kills.pop(id, 0)
        try:
            if result := process.result():
                self._queue.finish(id, *result)
            elif kills < RESTARTS:
                self._kills[id] = kills + 1
                self._queue.put_back(id)
            else:
                raise StabsearchError(
                    f"The sweep's process was killed {kills + 1} times, as happens when memory "
                    "runs out. Its trials are kept: extend it to carry on."
                )
        except UnlikeTrials as error:
            self._refuse(id, str(error))
        except StabsearchError as error:
            self._queue.fail(id, str(error))

    def _refuse(self, id: str, why: str) -> None:
        """Take an extension back, or fail it if it has run trials: they may refute the answer."""
        has_run = has_new_trials(self._queue.folder(id), self._queue.earlier_folder(id))
        if not self._queue.take_back_extension(id, why, has_new_trials=has_run):
            self._queue.fail(id, why)

    def _start_waiting(self) -> None:
        # Once one sweep waits for GPUs, later ones may not take them, or it could wait for ever.
        gpus_awaited = False
        for sweep in self._queue.waiting():
            if len(self._running) >= self._parallel:
                return
            if sweep.id in self._running:  # cancelled and extended again, and not yet gone
                continue
            try:
                workload = self._workload_of(sweep)
                asked = {key: n for key, n in sweep.set.items() if key in ("workers", "ranks")}
                gpus = self._gpus.find(workload.config.model_copy(update=asked))
                if gpus is None or (gpus and gpus_awaited):
                    gpus_awaited = True
                elif started := self._queue.start(sweep.id, gpus):
                    lock = self._lock.fileno()
                    self._running[sweep.id] = SweepProcess(started, workload, self._queue, lock)
                    self._gpus.take(gpus)
            except (StabsearchError, OSError) as error:
                self._queue.start(sweep.id, [])
                self._queue.fail(sweep.id, f"The sweep could not start: {error}")

    def _workload_of(self, sweep: Sweep) -> Workload:
        if sweep.workload not in self._workloads:
            raise StabsearchError(
                f"the service no longer offers {sweep.workload}. Name it with --workload, and "
                "extend the sweep to carry on."
            )
        return self._workloads[sweep.workload]
