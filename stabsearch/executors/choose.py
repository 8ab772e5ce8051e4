"""The executor that a config asks for."""

from stabsearch.config.schema import Config
from stabsearch.executors.base import Executor, WorkerSetup
from stabsearch.executors.local import LocalExecutor


def open_executor(config: Config, setup: WorkerSetup) -> Executor:
    return LocalExecutor(setup, config.workers)
