"""One sweep's process: start it, stop it, and read how it ended."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, UnlikeTrials
from stabsearch.core.secrets import masked
from stabsearch.executors.devices import gpu_variable
from stabsearch.processes.supervisor import Supervised
from stabsearch.service import tokens
from stabsearch.service.changes import cannot_go_on
from stabsearch.service.gpus import on_cluster
from stabsearch.service.models import Sweep
from stabsearch.service.queue import CANCELLED_CODE, Queue
from stabsearch.service.snapshots import journal_in
from stabsearch.service.workloads import Workload, assignments, has_been_read
from stabsearch.store.folder import PROGRESS
from stabsearch.sweep.meter import WHOLE_TIME_VARIABLE

GRACE_SECONDS = 20
_ANSWER_CODES = (0, 1, 3)


def tail(path: Path, size: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return masked(file.read(size).decode(errors="replace"))
    except OSError:
        return ""


class SweepProcess(Supervised):
    """The process that runs a sweep.

    It ends with its server, and so is never left on a GPU that the next believes to be free.
    """

    def __init__(self, sweep: Sweep, workload: Workload, queue: Queue, held_lock: int) -> None:
        """The process inherits `held_lock`, and so keeps it locked for as long as it lives."""
        self.gpus = sweep.gpus
        self._log_path = queue.log_path(sweep.id)
        folder = queue.folder(sweep.id)
        overrides = sweep.set | {"name": sweep.title}
        self._sweep = sweep
        self._workload = workload
        self._folder = folder
        self._awaits_length = not workload.vet_again(sweep, None).knows_length
        environment = {key: value for key, value in os.environ.items() if key != tokens.VARIABLE}
        environment[WHOLE_TIME_VARIABLE] = "1"
        if not on_cluster(workload.config):
            environment[gpu_variable()] = ",".join(sweep.gpus)
            if ":" in workload.config.device:
                overrides["device"] = "cuda"  # the one GPU that it sees
        command = [sys.executable, "-m", "stabsearch", sweep.kind, workload.target]
        command += [f"--out={folder}", "--json", *(f"--set={a}" for a in assignments(overrides))]
        if sweep.within:
            command.append(f"--within={sweep.within}")
        (folder / PROGRESS).unlink(missing_ok=True)
        self._log_path.parent.mkdir(exist_ok=True)
        self._output = tempfile.TemporaryFile(dir=self._log_path.parent)  # noqa: SIM115
        with self._log_path.open("ab") as log:
            super().__init__(
                command,
                grace=GRACE_SECONDS,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=log,
                env=environment,
                pass_fds=[held_lock],
            )
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        super().stop()

    def close(self) -> None:
        super().close()
        self._output.close()

    def check_limits(self) -> None:
        """Refuse a budget that proves too large once the preflight has read the job's length."""
        journal = journal_in(self._folder) if self._awaits_length else None
        plan = journal.plan if journal else None
        if not (journal and plan and (has_been_read(plan) or journal.trials)):
            return
        self._awaits_length = False
        self._workload.vet_again(self._sweep, plan).accepted()

    def result(self) -> tuple[str, int] | None:
        """Its answer and exit code; None if it was cut off; an error if it failed."""
        code = self.wait()
        if code is None or code < 0 or code == CANCELLED_CODE:
            return None
        self._output.seek(0)
        try:
            printed: dict[str, Any] = json.load(self._output)
        except ValueError:
            printed = {}
        # Python also exits with 1 when it cannot start, which must not read as a no-go.
        if code in _ANSWER_CODES and "status" in printed:
            judged = printed["command"] != "run" and printed["baseline"]
            return judged["verdict"] if judged else printed["status"], code
        if "change" in printed:
            raise UnlikeTrials(cannot_go_on(printed["change"]), change=printed["change"])
        raise StabsearchError(
            printed.get("error")
            or f"The sweep exited with code {code}.\n{tail(self._log_path, 2000)}".strip()
        )
