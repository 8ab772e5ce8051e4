"""One of our own modules in a process of its own, and a channel to it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

from stabsearch.processes.supervisor import OUTSIDE_SIGNALS, Supervised

PACKAGE = Path(__file__).parents[1]
_START = """
import os, sys
from multiprocessing.connection import Connection
sys.path.append({root!r})
os.set_inheritable({channel}, False)
from {module} import main
main(Connection({channel}))
"""


class Child(Supervised):
    """One of our modules in a subprocess. Multiprocessing would run the user's script again."""

    def __init__(
        self, module: str, log: IO[bytes], environment: Mapping[str, str], scratch: Path | None
    ) -> None:
        """Runs the module's `main(channel)`."""
        self.channel, theirs = Pipe()
        start = _START.format(root=str(PACKAGE.parent), channel=theirs.fileno(), module=module)
        with theirs:
            super().__init__(
                [sys.executable, "-P", "-c", start],
                scratch=scratch,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, "PYTHONUNBUFFERED": "1"},
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # a child that has died is noticed when it is next read
            self.channel.send(message)

    def close(self) -> None:
        if not self.channel.closed:
            super().close()
            self.channel.close()

    @property
    def was_killed(self) -> bool:
        """Whether a signal from outside ended it. Ask once the channel has closed."""
        return -(self.wait() or 0) in OUTSIDE_SIGNALS

    def describe_exit(self) -> str:
        """Say how it ended. Call it once the channel has closed."""
        code = self.wait()
        if code is None:
            return "stopped answering"
        if code >= 0:
            return f"exited with code {code}"
        hint = ", as happens when the machine runs out of memory" if code == -signal.SIGKILL else ""
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
