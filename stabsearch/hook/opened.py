"""A log of the user's files that a trial opens, by which a sweep knows what its answer rests on."""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from .shadow import is_within

# Of each process. A data set of many files is known by the first of them.
MOST_FILES = 1000
_SYSTEM = ["/dev", "/proc", "/sys", "/run", "/etc", "/usr/lib", "/usr/share"]


class OpenedLog:
    def __init__(self, path: str, ignored: list[str]) -> None:
        libraries = [os.path.dirname(os.__file__), site.getusersitepackages()]
        libraries += [entry for entry in sys.path if entry.endswith("-packages")]
        ours = os.path.dirname(os.path.dirname(__file__))
        self._ignored = [*ignored, *_SYSTEM, *libraries, ours]
        self._path = path
        self._noted: set[tuple[str, str]] = set()
        self._os_open = os.open

    def note(self, path: Any, use: str) -> None:
        """`use` is "read", "imported" or "written"."""
        if use == "read" and len(self._noted) >= MOST_FILES:
            return
        name = os.path.abspath(os.fsdecode(path))
        if (name, use) in self._noted or is_within(name, self._ignored):
            return
        self._noted.add((name, use))
        # Opened each time, since a forked process may close what it inherits.
        log = self._os_open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(log, os.fsencode(f"{use} {name}\0"))
        os.close(log)

    def note_imports(self) -> None:
        get_code = SourceFileLoader.get_code

        def noting(loader: SourceFileLoader, name: str) -> Any:
            self.note(loader.path, "imported")
            return get_code(loader, name)

        SourceFileLoader.get_code = noting  # type: ignore[assignment]


def read_log(data: bytes, *, writes_are_real: bool) -> dict[str, str]:
    """Each file's first use. Where writes are real, one that was written at all is "written"."""
    uses: dict[str, str] = {}
    for entry in os.fsdecode(data).split("\0")[:-1]:
        use, _, name = entry.partition(" ")
        if name not in uses or (writes_are_real and use == "written"):
            uses[name] = use
    return uses
