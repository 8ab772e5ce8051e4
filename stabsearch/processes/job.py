"""A user's command, with its output."""

import os
import select
import shlex
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from stabsearch.core.errors import StabsearchError
from stabsearch.processes.supervisor import KILL_SECONDS, Supervised

STDOUT, STDERR = 1, 2

Output = list[tuple[int, bytes]]


def shell_code(code: int | None) -> int | None:
    """Return an exit code as a shell gives it: death by a signal is 128 plus its number."""
    return code if code is None or code >= 0 else 128 - code


class Job(Supervised):
    """Runs without a shell. Leaving its `with` block leaves none of its processes alive.

    `env` is added to this process's own. With `merge_output` the job has one pipe, which keeps
    the order of its lines.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace: float = 5.0,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        merge_output: bool = True,
        inherit_stdin: bool = False,
        lingers: bool = False,
    ) -> None:
        try:
            super().__init__(
                command,
                grace=grace,
                lingers=lingers,
                cwd=cwd,
                # Into a pipe, Python would hold back kilobytes of lines.
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=None if inherit_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merge_output else subprocess.PIPE,
            )
            _ = self.pid
        except OSError as error:
            raise StabsearchError(
                f"Cannot start {shlex.quote(command[0])}: {error.strerror}. Give the program and "
                "its arguments as separate words, as in `python train.py`: no shell reads them."
            ) from None
        pipes = {STDOUT: self._reaper.stdout, STDERR: self._reaper.stderr}
        self._pipes = {pipe: channel for channel, pipe in pipes.items() if pipe}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for _ in self.stop_and_drain():
            pass
        self.close()
        for pipe in self._pipes:
            pipe.close()

    @property
    def exit_code(self) -> int | None:
        """Its exit code, as a shell gives it, or None while it runs."""
        return shell_code(self.wait(0))

    def read(self, timeout: float = 0.1) -> Output | None:
        """(channel, bytes) pairs that came within `timeout`; None once the job has ended."""
        ended = self.wait(0 if self._pipes else timeout) is not None
        output = []
        for pipe in select.select(list(self._pipes), [], [], 0 if ended else timeout)[0]:
            if chunk := os.read(pipe.fileno(), 2**20):
                output.append((self._pipes[pipe], chunk))
            else:
                del self._pipes[pipe]
                pipe.close()
        # A bar on standard error dates the record that follows it.
        return None if ended and not output else output[::-1]

    def stop_and_drain(self) -> Iterator[Output]:
        """Stop it, and give what it still prints: a full pipe would keep it from ending."""
        self.stop()
        deadline = time.monotonic() + self._grace + KILL_SECONDS
        while time.monotonic() < deadline and (output := self.read()) is not None:
            yield output
