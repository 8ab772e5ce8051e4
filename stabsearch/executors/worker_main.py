"""A worker process: it loads the factory once, then runs the trials that it is sent."""

import gc
import os
import signal
import sys
from multiprocessing.connection import Connection

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.trial_runner import TrialRunner


def main(channel: Connection) -> None:
    setup: WorkerSetup = channel.recv()
    os.chdir(setup.directory)
    sys.path[:] = [*setup.search_path, str(setup.base_dir), str(setup.directory)]
    if not isinstance(setup.factory, Command):
        _import_torch()
    try:
        runner = TrialRunner(setup)
        while True:
            channel.send(runner.run(channel.recv(), channel.send))
    except StabsearchError as error:
        channel.send(error)
        signal.pause()  # the owner reads the refusal, then ends this process


def _import_torch() -> None:
    """Collecting garbage among torch's objects, which never die, is a quarter of its import."""
    gc.disable()
    import torch._dynamo  # noqa: F401  # every optimizer imports it

    gc.freeze()
    gc.enable()
