"""A worker process: it loads the factory once, then runs the trials that it is sent."""

import gc
import os
import signal
import sys
import tempfile
from multiprocessing.connection import Connection

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.secrets import masked, secrets_in_environment
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.trial_runner import TrialRunner
from stabsearch.processes.isolation import isolate_this_process
from stabsearch.processes.peers import Peers


def main(channel: Connection) -> None:
    setup: WorkerSetup
    setup, rendezvous, scratch = channel.recv()
    peers = rendezvous and Peers(rendezvous, channel.send)
    os.chdir(setup.directory)
    sys.path[:] = [*setup.search_path, str(setup.base_dir), str(setup.directory)]
    own = scratch / "own"
    if isinstance(setup.factory, Command):
        tempfile.tempdir = str(scratch)  # which is removed even if this process is killed
    else:
        isolate_this_process(own, setup.base_dir, setup.protection)
        _import_torch()
    try:
        runner = TrialRunner(setup, peers, own)
        while True:
            channel.send(runner.run(channel.recv(), channel.send))
    except StabsearchError as error:
        known = [*setup.secrets, *secrets_in_environment()]
        channel.send(StabsearchError(masked(str(error), known)))
        signal.pause()  # the owner reads the refusal, then ends this process


def _import_torch() -> None:
    """Import torch with the garbage collector off, which saves a quarter of the time."""
    gc.disable()
    import torch._dynamo  # every optimizer imports it

    # Each precision and batch size is compiled again. Past the limit, torch would run eagerly.
    limits = torch._dynamo.config
    limits.cache_size_limit = limits.accumulated_cache_size_limit
    gc.freeze()
    gc.enable()
