"""The handle on a worker process."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from stabsearch.core.errors import StabsearchError
from stabsearch.core.secrets import secrets_in_environment
from stabsearch.core.trial import SETTING_UP, Outcome, TrialResult, TrialSpec
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.patience import Patience, Wait
from stabsearch.processes.child import Child
from stabsearch.processes.masked_log import MaskedLog
from stabsearch.processes.peers import Rendezvous


class Worker:
    """Turns a crash or a hang into a result, for the local executor and on Ray's nodes alike."""

    def __init__(
        self,
        setup: WorkerSetup,
        environment: Mapping[str, str],
        log: IO[bytes],
        patience: Patience,
        scratch: Path | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        scratch = scratch or Path(tempfile.mkdtemp(prefix="stabsearch-"))
        if rendezvous and not rendezvous.rank:
            rendezvous = replace(rendezvous, folder=scratch)
        self._log = MaskedLog(log, [*setup.secrets, *secrets_in_environment()])
        self._child = Child(f"{__package__}.worker_main", self._log.output, environment, scratch)
        self._patience = patience
        self._child.send((setup, rendezvous, scratch))
        self.channel = self._child.channel
        self._rank = rendezvous.rank if rendezvous and rendezvous.world_size > 1 else None
        # Where rank 0 listens for the others.
        self.port = rendezvous.port if rendezvous else 0
        if rendezvous and not rendezvous.rank:
            with suppress(EOFError, OSError):  # `read` reports its death
                self.port = self.channel.recv().port
        self.warm = False
        self.step = 0
        self._waiting_for: Wait = "loading"
        self._began = self._heard = time.monotonic()

    def is_usable(self) -> bool:
        """Whether it can take a trial, which must not be blamed for a death while it was idle."""
        if not self.channel.closed and self.channel.poll():
            self.read()
        return not self.channel.closed

    def begin(self, spec: TrialSpec) -> None:
        self.step = 0
        self._waiting_for = "setup" if self.warm else "loading"
        self._began = self._heard = time.monotonic()
        self._child.send(spec)

    def read(self) -> TrialResult | None:
        """The trial's result, once there is one. Never waits for the trial."""
        try:
            while self.channel.poll():
                message = self.channel.recv()
                self._log.copy_lines()
                if isinstance(message, StabsearchError):
                    raise message
                if isinstance(message, TrialResult):
                    self.warm = True
                    if message.worker_lost:
                        self.close()
                    return message
                self._patience.saw(self._waiting_for, time.monotonic() - self._heard)
                self._heard = time.monotonic()
                self._waiting_for = "step" if message > 0 else "setup"
                if message != SETTING_UP:
                    self.step = message
        except (EOFError, OSError):
            how = self._child.describe_exit()
            killed = self._child.was_killed
            whose = "" if self._rank is None else f" of rank {self._rank}"
            lost = self._lost(Outcome.ERROR, f"The worker{whose} {how}. See workers.log.")
            return replace(lost, rank=self._rank, killed=killed, crashed=self.step > 0)
        self._log.copy_lines()
        silence = time.monotonic() - self._heard
        if silence > self._patience.limit(self._waiting_for):
            detail = f"No step ended for {silence:.0f} s. If that is normal, raise `stall_timeout`."
            return self._lost(Outcome.TIMEOUT, detail)
        return None

    def close(self) -> None:
        self._child.close()
        self._log.close()

    def _lost(self, outcome: Outcome, detail: str) -> TrialResult:
        self.close()
        seconds = time.monotonic() - self._began
        return TrialResult(
            outcome=outcome, detail=detail, steps=self.step, seconds=seconds, worker_lost=True
        )
