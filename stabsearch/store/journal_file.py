"""The journal's file, kept readable through full disks, signals and power cuts."""

import json
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend

_FORMAT_LINE = re.compile(rb'"user_attr": ?\{"format": ?(\d+)\}')


class JournalFile(JournalFileBackend):
    """Takes no lock. The folder's keeps other writers out, and unlike Optuna's cannot go stale."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Half a line is taken back: the next append would otherwise ruin the file."""
        size = self._path.stat().st_size
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(log, separators=(",", ":")) + "\n" for log in logs)
                # Waiting for the disk is most of a write's cost, and only a result is worth it.
                if any("record" in log.get("user_attr", ()) for log in logs):
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with suppress(OSError):
                os.truncate(self._path, size)
            raise


def stored_format(path: Path) -> int:
    """Found without parsing the journal, whose other lines a newer format may have changed."""
    with path.open("rb") as file:
        found = (_FORMAT_LINE.search(line, 0, 200) for line in file)
        return max((int(match[1]) for match in found if match), default=0)


def cut_torn_line(path: Path) -> None:
    """Optuna reads past a torn last line, but its next append would ruin the file."""
    with path.open("rb+") as file:
        start = end = 0
        last = b"{}\n"
        for line in file:
            if line.strip(b"\0 \r\n"):  # a power cut can leave zeros, and an editor blank lines
                start = end
                last = line
            end += len(line)
        try:
            json.loads(last)
            whole = last.endswith(b"\n")
        except ValueError:
            whole = False
        if (keep := min(end, start + len(last)) if whole else start) < end:
            file.truncate(keep)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of this block, so that the file and its copy in memory agree."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
