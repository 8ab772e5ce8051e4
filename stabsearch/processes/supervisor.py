"""The owner's handle on a command that runs under a reaper."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_REAPER = Path(__file__).with_name("reaper.py")
# How long the reapers may take over their work, once the grace has ended.
KILL_SECONDS = 10
# What a person, a scheduler or the kernel sends. A process that crashes gets other signals.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Supervised:
    """A command that outlives neither its owner nor its own end, nor do the processes it starts."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace: float = 0.0,
        scratch: Path | None = None,
        pass_fds: Sequence[int] = (),
        lingers: bool = False,
        **popen: Any,
    ) -> None:
        """`grace` is the time from SIGTERM to SIGKILL. `scratch` is removed however it ends.

        With `lingers`, what the command leaves behind is ended only by `stop` or the owner's death.
        """
        control, theirs = socket.socketpair()
        self._listen_to(control, grace)
        options = theirs.fileno(), os.getpid(), grace, " ".join(map(str, pass_fds)), scratch or ""
        mode = "lingers" if lingers else ""
        with theirs:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", _REAPER, *map(str, options), mode, *command],
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
                **popen,
            )

    def _listen_to(self, control: socket.socket, grace: float) -> None:
        self._control_socket = control
        self._grace = grace
        self._heard = b""
        self._ended = False

    @property
    def pid(self) -> int:
        """Waits for the command to start, and raises an OSError if it cannot."""
        while not (self._heard or self._ended):
            self._listen(None)
        number = int(self._heard.split()[0]) if self._heard else -1
        if number < 0:
            raise OSError(-number, os.strerror(-number))
        return number

    def wait(self, timeout: float = KILL_SECONDS) -> int | None:
        """The exit code once every process is gone, and else None. It is negative for a signal."""
        with suppress(TimeoutError, BlockingIOError):
            while not self._ended:
                self._listen(timeout)
        if not self._ended:
            return None
        return -signal.SIGKILL if self._reported_code is None else self._reported_code

    @property
    def _reported_code(self) -> int | None:
        """The command's exit code, if the reaper has sent it."""
        numbers = self._heard.split()
        return int(numbers[1]) if len(numbers) > 1 else None

    def send_signal(self, number: int) -> None:
        """Signal its process group, as a terminal would."""
        with suppress(OSError):
            os.killpg(self.pid, number)

    def stop(self) -> None:
        """Begin to end it, without waiting."""
        with suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.stop()
        self.wait(self._grace + KILL_SECONDS)
        if len(self._heard.split()) == 1:  # no exit code came, so the reapers may have been killed
            self.send_signal(signal.SIGKILL)
        self._ended = True
        self._control_socket.close()
        self._wait_for_reaper()

    def _wait_for_reaper(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._reaper.wait(KILL_SECONDS)

    def _listen(self, timeout: float | None) -> None:
        self._control_socket.settimeout(timeout)
        chunk = self._control_socket.recv(64)
        self._heard += chunk
        self._ended = not chunk
