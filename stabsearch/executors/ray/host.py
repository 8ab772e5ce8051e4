"""The Ray actor: it holds one rank's resources on a node, and looks after one worker there.

The worker is a process of its own, so a crash or a hang in a trial never costs the actor, and
the loss of an actor always means the loss of its node and never a fault of the trial.
"""

import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.executors.devices import gpu_variable
from stabsearch.executors.patience import Patience
from stabsearch.executors.ray.project import Project
from stabsearch.executors.worker import Worker
from stabsearch.processes.peers import Rendezvous

POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Update:
    # None while the trial runs. A refusal travels as data, since Ray would wrap an exception.
    outcome: TrialResult | StabsearchError | None
    step: int
    printed: bytes
    patience: Patience


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    address: str
    # Those that Ray gave this host.
    gpus: list[str]
    sees_project: bool


class Host:
    def __init__(self, project: Project, environment: dict[str, str], temp: Path | None) -> None:
        """`temp` is a private Ray's folder, and None on a cluster."""
        self._project = project
        self._environment = environment
        self._temp = temp
        self._patience = Patience(project.setup.stall_seconds)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._forwarded = 0
        self._worker: Worker | None = None
        self._refusal: StabsearchError | None = None

    def node(self) -> Node:
        return Node(
            name=ray.get_runtime_context().get_node_id(),
            address=ray.util.get_node_ip_address(),
            gpus=list(map(str, ray.get_gpu_ids())),
            sees_project=self._project.is_here(),
        )

    def prepare(self, archive: bytes | None) -> None:
        self._archive = archive

    def start(self, rendezvous: Rendezvous | None, gpus: list[str]) -> int:
        """Replace the worker. Gives the port at which the ranks meet."""
        if self._worker:
            self._worker.close()
        self._worker = self._new_worker(rendezvous, gpus)
        return self._worker.port

    def is_usable(self) -> bool:
        try:
            return self._worker is not None and self._worker.is_usable()
        except StabsearchError as refusal:
            self._refusal = refusal  # for `poll` to report
            return True

    def begin(self, spec: TrialSpec, patience: Patience) -> Update:
        assert self._worker
        self._patience.learn_from(patience)
        self._worker.begin(spec)
        return self._update(None)

    def stop(self) -> Update:
        assert self._worker
        self._worker.close()
        return self._update(None)

    def poll(self) -> Update:
        assert self._worker
        if self._refusal:
            return self._update(self._refusal)
        self._worker.channel.poll(POLL_SECONDS)
        try:
            return self._update(self._worker.read())
        except StabsearchError as refusal:
            return self._update(refusal)

    def _update(self, outcome: TrialResult | StabsearchError | None) -> Update:
        log = self._log.fileno()
        printed = os.pread(log, os.fstat(log).st_size - self._forwarded, self._forwarded)
        self._forwarded += len(printed)
        step = self._worker.step if self._worker else 0
        return Update(outcome=outcome, step=step, printed=printed, patience=self._patience)

    def _new_worker(self, rendezvous: Rendezvous | None, gpus: list[str]) -> Worker:
        scratch = Path(tempfile.mkdtemp(prefix="stabsearch-", dir=self._temp))
        project = self._project
        own = project.unpacked(self._archive, scratch) if self._archive else project.setup
        setup = replace(own, search_path=[*own.search_path, *sys.path])
        environment = self._environment | ({gpu_variable(): ",".join(gpus)} if gpus else {})
        # A script is a new interpreter, and a cluster's node has none of the driver's variables.
        if isinstance(setup.factory, Command) and self._temp is None:
            entries = [os.environ.get("PYTHONPATH"), *own.search_path]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        return Worker(setup, environment, self._log, self._patience, scratch, rendezvous)
