"""The executor that a config asks for."""

from stabsearch.config.schema import Config
from stabsearch.core.errors import StabsearchError
from stabsearch.executors.base import Executor, WorkerSetup
from stabsearch.executors.local import LocalExecutor
from stabsearch.executors.ray.executor import RayExecutor


def open_executor(config: Config, setup: WorkerSetup) -> Executor:
    if config.executor == "ray":
        return RayExecutor(setup, config.workers, config.ray)
    if config.ray.address and "executor" not in config.model_fields_set:
        raise StabsearchError(
            "ray.address is set, but trials would run on this machine. Add `executor: ray`, "
            "or `executor: local` if you mean that."
        )
    return LocalExecutor(setup, config.workers)
