"""The Ray actor: it holds one trial's resources on a node, and looks after one worker there.

The worker is a process of its own, so a crash or a hang in a trial never costs the actor, and
the loss of an actor always means the loss of its node and never a fault of the trial.
"""

import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.executors.patience import Patience
from stabsearch.executors.ray.project import Project
from stabsearch.executors.worker import Worker

POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Update:
    # None while the trial runs. A refusal travels as data, since Ray would wrap an exception.
    outcome: TrialResult | StabsearchError | None
    step: int
    printed: bytes
    patience: Patience


class Host:
    def __init__(self, project: Project, environment: dict[str, str], temp: Path | None) -> None:
        """`temp` is a private Ray's folder, and None on a cluster."""
        self._project, self._environment, self._temp = project, environment, temp
        self._patience = Patience(project.setup.stall_seconds)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._forwarded = 0

    def sees_project(self) -> bool:
        return self._project.is_here()

    def prepare(self, archive: bytes | None) -> None:
        self._archive = archive
        self._worker = self._new_worker()

    def begin(self, spec: TrialSpec, patience: Patience) -> Update:
        self._patience.learn_from(patience)
        try:
            if not self._worker.is_usable():
                self._worker = self._new_worker()
        except StabsearchError as refusal:
            return self._update(refusal)
        self._worker.begin(spec)
        return self._update(None)

    def poll(self) -> Update:
        self._worker.channel.poll(POLL_SECONDS)
        try:
            return self._update(self._worker.read())
        except StabsearchError as refusal:
            return self._update(refusal)

    def _update(self, outcome: TrialResult | StabsearchError | None) -> Update:
        log = self._log.fileno()
        printed = os.pread(log, os.fstat(log).st_size - self._forwarded, self._forwarded)
        self._forwarded += len(printed)
        step = self._worker.step
        return Update(outcome=outcome, step=step, printed=printed, patience=self._patience)

    def _new_worker(self) -> Worker:
        scratch = Path(tempfile.mkdtemp(prefix="stabsearch-", dir=self._temp))
        project = self._project
        own = project.unpacked(self._archive, scratch) if self._archive else project.setup
        setup = replace(own, search_path=[*own.search_path, *sys.path])
        environment = dict(self._environment)
        # A script is a new interpreter, and a cluster's node has none of the driver's variables.
        if isinstance(setup.factory, Command) and self._temp is None:
            entries = [os.environ.get("PYTHONPATH"), *own.search_path]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        return Worker(setup, environment, self._log, self._patience, scratch)
