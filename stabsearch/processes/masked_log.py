"""Copy what a process prints into a log, without its secrets."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from stabsearch.core.secrets import masked


class MaskedLog:
    def __init__(self, log: IO[bytes], secrets: Sequence[str]) -> None:
        """Give `output` to the process. It is a file with no name, which the process can read."""
        self.output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log = os.fdopen(os.dup(log.fileno()), "ab", buffering=0)
        self._secrets = secrets
        self._copied = 0

    def copy_lines(self) -> None:
        """Copy the lines that have ended. Half of one may hold half of a secret."""
        printed = self._unread()
        self._copy(printed[: 1 + max(printed.rfind(b"\n"), printed.rfind(b"\r"))])

    def close(self) -> None:
        self._copy(self._unread())
        self.output.close()
        self._log.close()

    def _unread(self) -> bytes:
        if self.output.closed:
            return b""
        descriptor = self.output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size - self._copied, self._copied)

    def _copy(self, printed: bytes) -> None:
        self._copied += len(printed)
        if printed:
            text = masked(printed.decode(errors="surrogateescape"), self._secrets)
            with suppress(OSError):  # the journal reports a full disk
                self._log.write(text.encode(errors="surrogateescape"))
