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
from stabsearch.processes.peers import Peers


def main(channel: Connection) -> None:
    setup: WorkerSetup
    setup, rendezvous = channel.recv()
    peers = rendezvous and Peers(rendezvous, channel.send)
    os.chdir(setup.directory)
    sys.path[:] = [*setup.search_path, str(setup.base_dir), str(setup.directory)]
    if not isinstance(setup.factory, Command):
        _import_torch()
    try:
        runner = TrialRunner(setup, peers)
        while True:
            channel.send(runner.run(channel.recv(), channel.send))
    except StabsearchError as error:
        channel.send(error)
        signal.pause()  # the owner reads the refusal, then ends this process


def _import_torch() -> None:
    """Collecting garbage among torch's objects, which never die, is a quarter of its import."""
    gc.disable()
    import torch._dynamo  # every optimizer imports it

    # Each precision and batch size is compiled again. Past the limit, torch would run eagerly.
    limits = torch._dynamo.config
    limits.cache_size_limit = limits.accumulated_cache_size_limit
    gc.freeze()
    gc.enable()
