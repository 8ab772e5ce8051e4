"""A command in a process group of its own, which can be stopped with all that it started."""

import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from stabsearch.core.errors import StabsearchError

STDOUT, STDERR = 1, 2
_CENSUS_SECONDS = 1.0

Output = list[tuple[int, bytes]]


class Job:
    """Runs without a shell. Leaving its `with` block leaves none of its processes alive.

    `env` is added to this process's own. With `merge_output` the job has one pipe, which keeps
    the order of its lines.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        merge_output: bool = True,
        inherit_stdin: bool = False,
    ) -> None:
        try:
            self._process = subprocess.Popen(
                list(command),
                cwd=cwd,
                # Into a pipe, Python would hold back kilobytes of lines.
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=None if inherit_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merge_output else subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise StabsearchError(
                f"Cannot start {shlex.quote(command[0])}: {error.strerror}. Give the program and "
                "its arguments as separate words, as in `python train.py`: no shell reads them."
            ) from None
        self.pid = self._process.pid
        pipes = {STDOUT: self._process.stdout, STDERR: self._process.stderr}
        self._pipes = {pipe: channel for channel, pipe in pipes.items() if pipe}
        # torchrun gives its ranks sessions of their own, and an orphan's parent is no clue.
        self._family = {psutil.Process(self.pid)}
        self._counted = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        for pipe in self._pipes:
            pipe.close()

    @property
    def exit_code(self) -> int | None:
        """None while it runs. Death by a signal is 128 plus its number, as in a shell."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def read(self, timeout: float = 0.1) -> Output | None:
        """(channel, bytes) pairs that came within `timeout`; None once the job has ended."""
        ended = self.exit_code is not None
        if time.monotonic() - self._counted > _CENSUS_SECONDS:
            self._living()
        output = self._drain(0 if ended else timeout)
        return None if ended and not output else output

    def send(self, number: int) -> None:
        """Signal the job's process group, as a terminal would."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def stop(
        self, grace: float = 5.0, on_output: Callable[[Output], None] = lambda output: None
    ) -> None:
        """SIGTERM, and after `grace` seconds SIGKILL. A launcher gets to stop its own ranks."""
        if not self._living():
            return
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)
        told: set[psutil.Process] = set()
        deadline = time.monotonic() + grace
        try:
            while (living := self._living()) and time.monotonic() < deadline:
                if self.exit_code is not None:
                    self._signal_outsiders(living - told, signal.SIGTERM)
                    told |= living
                on_output(self._drain(0.05))  # a full pipe would block its last words
        finally:
            self._kill()

    def _kill(self) -> None:
        deadline = time.monotonic() + 10  # a process stuck in a driver cannot be killed
        while (living := self._living()) and time.monotonic() < deadline:
            for process in living:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)
        self._process.poll()

    def _signal_outsiders(self, processes: set[psutil.Process], number: int) -> None:
        for process in processes:
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self.pid:
                    process.send_signal(number)

    def _drain(self, timeout: float) -> Output:
        output = []
        for pipe in select.select(list(self._pipes), [], [], timeout)[0]:
            if chunk := os.read(pipe.fileno(), 2**20):
                output.append((self._pipes[pipe], chunk))
            else:
                del self._pipes[pipe]
                pipe.close()
        return output[::-1]  # a bar on standard error dates the record that follows it

    def _living(self) -> set[psutil.Process]:
        """The job's processes: its session, its descendants, and those seen earlier."""
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == self.pid:
                    self._family.add(psutil.Process(pid))
        found: set[psutil.Process] = set()
        for process in sorted(self._family, key=lambda each: each.pid):
            if process not in found:
                with suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        self._family = set(filter(_is_alive, found))
        self._counted = time.monotonic()
        return set(self._family)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
