"""A worker process: it loads the factory once, then runs the trials that it is sent."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from stabsearch.core.errors import StabsearchError
from stabsearch.executors.trial_runner import TrialRunner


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
            channel.send(runner.run(channel.recv(), channel.send))
    except StabsearchError as error:
        channel.send(error)
        signal.pause()  # the driver reads the refusal, then ends this process
