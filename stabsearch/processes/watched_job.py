"""A user's real job, whose background work must come to no harm from being watched."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from stabsearch.processes.job import Job, Output, shell_code
from stabsearch.processes.reaper import JOB_SIGNALS
from stabsearch.processes.supervisor import KILL_SECONDS

# How long output is still read after the command has ended: a `tee` may hold its last lines.
_SETTLE_SECONDS = 1.0
# A process that prints into a pipe with no reader dies. So this takes over each pipe once its own
# standard error is closed, which happens however the owner goes.
_IGNORED = " ".join(name.removeprefix("SIG") for name in JOB_SIGNALS)
_RELAY = f"trap '' {_IGNORED}; read _ <&2; exec 2>/dev/null; cat; cat >/dev/null"


class WatchedJob(Job):
    """As a `Job`, unless `dismiss` is called: then what its command left behind runs on."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        super().__init__(command, inherit_stdin=True, lingers=True, **options)
        self._is_dismissed = False
        closed_later, self._holds_relays = os.pipe()
        self._relays = [
            subprocess.Popen(
                ["/bin/sh", "-c", _RELAY],
                stdin=pipe,
                stdout=channel,
                stderr=closed_later,
                env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                start_new_session=True,
            )
            for pipe, channel in self._pipes.items()
        ]
        os.close(closed_later)

    def __exit__(self, *exception: object) -> None:
        if self._is_dismissed:
            self.close()
        else:
            super().__exit__(*exception)
        os.close(self._holds_relays)
        for relay in self._relays:
            with suppress(subprocess.TimeoutExpired):
                relay.wait(0 if self._is_dismissed else KILL_SECONDS)

    @property
    def command_code(self) -> int | None:
        """As `exit_code`, but without waiting for the processes that the command started."""
        code = self.exit_code
        return shell_code(self._reported_code) if code is None else code

    def output(self) -> Iterator[Output]:
        """Give what it prints, at least ten times a second, until the command has ended."""
        deadline = None
        while (output := self.read()) is not None:
            yield output
            if deadline is None and self.command_code is not None:
                deadline = time.monotonic() + _SETTLE_SECONDS
            elif deadline is not None and time.monotonic() > deadline:
                return

    def dismiss(self) -> bool:
        """Let go of any processes that outlive the command, and return whether there are some."""
        if self.exit_code is None:
            self._is_dismissed = True
            with suppress(OSError):  # the last has just ended
                self._control_socket.send(b".")
        return self._is_dismissed
