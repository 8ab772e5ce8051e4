"""Run trials in worker processes on this machine."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

import stabsearch
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.executors.base import Finished, WorkerSetup
from stabsearch.executors.devices import worker_environments

# The least silence that counts as a hang: between steps, before a trial's first step, and
# while a new worker may be downloading and loading. The first two grow with what has been seen.
STEP_STALL_SECONDS = 30.0
SETUP_STALL_SECONDS = 60.0
LOADING_STALL_SECONDS = 1800.0
STALL_FACTOR = 20


class _Worker:
    """A plain subprocess: multiprocessing would run the user's own script again in each one."""

    def __init__(self, setup: WorkerSetup, environment: dict[str, str]) -> None:
        self.channel, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        package_parent = str(Path(stabsearch.__file__).parents[1])
        start = f"import sys; sys.path.append({package_parent!r}); "
        start += "from stabsearch.executors.worker import main; main()"
        with setup.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), str(lifeline)],
                pass_fds=(theirs.fileno(), lifeline),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        theirs.close()
        os.close(lifeline)
        self.send(([str(Path(entry).absolute()) for entry in sys.path], setup))
        self.ticket: int | None = None
        self.warm = False
        self.step = 0
        self.began = self.heard = time.monotonic()

    def send(self, message: object) -> None:
        with suppress(OSError):  # a worker that has died is noticed when it is next read
            self.channel.send(message)

    def end(self) -> int:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.channel.close()
        os.close(self._lifeline)
        return self.process.wait()


class LocalExecutor:
    def __init__(self, setup: WorkerSetup, workers: int | None) -> None:
        self._setup = setup
        self._environments = worker_environments(setup.device, workers)
        # Started when first needed, so that a sweep with nothing left to run starts none.
        self._workers: list[_Worker | None] = [None] * len(self._environments)
        self._slowest_step = self._slowest_setup = self._slowest_loading = 0.0

    @property
    def slots(self) -> int:
        return len(self._workers)

    @property
    def steps_in_flight(self) -> int:
        return sum(worker.step for worker in self._busy())

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        started = [
            worker or _Worker(self._setup, environment)
            for worker, environment in zip(self._workers, self._environments, strict=True)
        ]
        self._workers = list(started)
        worker = max((each for each in started if each.ticket is None), key=lambda w: w.warm)
        worker.ticket, worker.step = ticket, 0
        worker.began = worker.heard = time.monotonic()
        worker.send(spec)

    def collect(self, timeout: float) -> list[Finished]:
        wait([worker.channel for worker in self._busy()], timeout)
        finished = []
        for worker in self._busy():
            ticket, result = worker.ticket, self._read(worker)
            if ticket is not None and result is not None:
                worker.ticket = None
                finished.append(Finished(ticket, result))
        return finished

    def close(self) -> None:
        for worker in self._workers:
            if worker:
                self._retire(worker)

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker and worker.ticket is not None]

    def _retire(self, worker: _Worker) -> int:
        self._workers[self._workers.index(worker)] = None
        return worker.end()

    def _read(self, worker: _Worker) -> TrialResult | None:
        alive = worker.process.poll() is None
        try:
            while worker.channel.poll():
                message = worker.channel.recv()
                if isinstance(message, StabsearchError):
                    raise message
                if isinstance(message, TrialResult):
                    worker.warm = True
                    if "CUDA error" in message.detail:  # the context is spoilt for good
                        self._retire(worker)
                    return message
                self._heard(worker, step=message)
        except (EOFError, OSError):
            alive = False
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(timeout=5)
        if not alive:
            return self._lost(worker, Outcome.ERROR, _describe_exit(self._retire(worker)))
        if (silence := time.monotonic() - worker.heard) > self._patience(worker):
            self._retire(worker)
            detail = f"No step ended for {silence:.0f} s. If that is normal, raise `stall_timeout`."
            return self._lost(worker, Outcome.TIMEOUT, detail)
        return None

    def _heard(self, worker: _Worker, step: int) -> None:
        silence = time.monotonic() - worker.heard
        if worker.step:
            self._slowest_step = max(self._slowest_step, silence)
        elif worker.warm:
            self._slowest_setup = max(self._slowest_setup, silence)
        else:
            self._slowest_loading = max(self._slowest_loading, silence)
        worker.step, worker.heard = step, time.monotonic()

    def _patience(self, worker: _Worker) -> float:
        chosen, loading = self._setup.stall_seconds, self._slowest_loading
        if worker.step:
            first_steps = 0.0 if self._slowest_step else 2 * loading
            return chosen or max(STEP_STALL_SECONDS, STALL_FACTOR * self._slowest_step, first_steps)
        if worker.warm:
            return chosen or max(SETUP_STALL_SECONDS, 5 * self._slowest_setup, 3 * loading)
        usual = max(SETUP_STALL_SECONDS, 5 * loading) if loading else LOADING_STALL_SECONDS
        return max(usual, chosen or 0.0)

    def _lost(self, worker: _Worker, outcome: Outcome, detail: str) -> TrialResult:
        seconds = time.monotonic() - worker.began
        return TrialResult(outcome=outcome, detail=detail, steps=worker.step, seconds=seconds)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"The worker exited with code {code}. See workers.log."
    hint = ", as happens when the machine runs out of memory" if code == -signal.SIGKILL else ""
    return f"The worker was killed by {signal.Signals(-code).name}{hint}. See workers.log."
