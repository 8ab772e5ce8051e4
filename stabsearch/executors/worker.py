"""A worker process: it loads the factory once, then runs the trials that it is sent."""

import os
import pickle
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.executors.base import WorkerSetup

HEARTBEAT_SECONDS = 0.2


class TrialRunner:
    """Loads the factory once, then runs trials."""

    def __init__(self, setup: WorkerSetup) -> None:
        from stabsearch.training.factory import explain, load_factory
        from stabsearch.training.precision import resolve_device

        self.device = resolve_device(setup.device)
        try:
            source = setup.factory
            self.factory = load_factory(source) if isinstance(source, str) else pickle.loads(source)
        except StabsearchError:
            raise
        except (Exception, SystemExit) as error:
            raise StabsearchError(f"The factory could not be loaded:\n{explain(error)}") from None

    def run(self, spec: TrialSpec, channel: Connection) -> TrialResult:
        from stabsearch.training.loop import run_trial
        from stabsearch.training.rehearsal import rehearse

        last_beat = 0.0

        def beat(step: int) -> None:
            nonlocal last_beat
            if time.monotonic() - last_beat > HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                channel.send(step)

        run = rehearse if spec.kind is Kind.PREFLIGHT else run_trial
        return run(self.factory, spec, self.device, beat)


def _end_with_driver(lifeline: int, channel: int) -> None:
    """Fork a sentinel that kills this process group once the driver is gone, however it went.

    A thread would not do: a trial stuck in native code can hold the interpreter lock.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def main() -> None:
    channel_fd, lifeline = map(int, sys.argv[1:])
    _end_with_driver(lifeline, channel_fd)
    os.set_inheritable(channel_fd, False)
    del sys.argv[1:]  # the user's module may parse arguments as it is imported
    channel = Connection(channel_fd)
    search_path, setup = channel.recv()
    sys.path[:] = [*search_path, str(setup.base_dir), str(Path.cwd())]
    try:
        runner = TrialRunner(setup)
        while True:
            channel.send(runner.run(channel.recv(), channel))
    except StabsearchError as error:
        channel.send(error)
        signal.pause()  # the driver reads the refusal, then ends this process
