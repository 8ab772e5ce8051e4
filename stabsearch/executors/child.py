"""A subprocess that outlives neither its owner nor its own end, and a channel to it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

import stabsearch

PACKAGE = Path(stabsearch.__file__).parent
_ENDING_SECONDS = 10


class Child:
    """A plain subprocess: multiprocessing would run the user's own script again in each one."""

    def __init__(
        self, module: str, log: IO[bytes], environment: Mapping[str, str], scratch: Path | None
    ) -> None:
        """Runs the module's `main(channel)`. `scratch` is removed however the child ends."""
        self.channel, their_channel = Pipe()
        self._lifeline, their_lifeline = socket.socketpair()
        self._lifeline.settimeout(_ENDING_SECONDS)
        start = (
            f"import sys; sys.path.append({str(PACKAGE.parent)!r}); "
            "from stabsearch.executors.keeper import kept_channel; channel = kept_channel(); "
            f"from {module} import main; main(channel)"
        )
        with their_channel, their_lifeline:
            ends = their_channel.fileno(), their_lifeline.fileno()
            arguments = map(str, (*ends, os.getpid(), scratch or ""))
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-c", start, *arguments],
                pass_fds=ends,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # a child that has died is noticed when it is next read
            self.channel.send(message)

    def exit_code(self) -> int:
        """For when the channel has closed. Negative for a signal."""
        with suppress(OSError, IndexError):
            return int(self._lifeline.recv(64).split()[0])
        return -signal.SIGKILL

    def end(self) -> None:
        if self.channel.closed:
            return
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            while self._lifeline.recv(64):  # it closes once the keepers have done their work
                pass
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self.channel.close()
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_ENDING_SECONDS)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when the machine runs out of memory" if code == -signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
