"""Copy what a process prints into a log, without its secrets."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from stabsearch.core.secrets import masked

# A progress bar may print for ever without ending a line.
_LONGEST_LINE = 2**16
_DRAIN_SECONDS = 2.0


class MaskedLog:
    def __init__(self, log: IO[bytes], secrets: Sequence[str]) -> None:
        """Give `pipe` to the process, and then close it."""
        source, pipe = os.pipe()
        self.pipe = os.fdopen(pipe, "wb")
        arguments = source, os.dup(log.fileno()), secrets
        self._thread = threading.Thread(target=_copy, args=arguments, daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Wait for the last lines of a process that has ended."""
        self._thread.join(_DRAIN_SECONDS)


def _copy(source: int, target: int, secrets: Sequence[str]) -> None:
    with os.fdopen(source, "rb") as lines, os.fdopen(target, "ab", buffering=0) as log:
        while line := lines.readline(_LONGEST_LINE):
            text = masked(line.decode(errors="surrogateescape"), secrets)
            with suppress(OSError):  # a full disk must not block the process
                log.write(text.encode(errors="surrogateescape"))
