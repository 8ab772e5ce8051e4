"""A sweep's folder: claim it, and write into it without ever leaving half a file."""

import errno
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from stabsearch.core.errors import StabsearchError
from stabsearch.core.progress import OnProgress, Progress

JOURNAL = "study.log"
WORKER_LOG = "workers.log"
PROGRESS = "progress.json"
SPENDING = ".spending.json"
_LOCK = ".stabsearch.lock"
_LITTER = {".DS_Store", "Thumbs.db", ".gitkeep", ".ipynb_checkpoints"}


def is_sweep(folder: Path) -> bool:
    """Another tool's `study.log` does not count: ours begins by creating the study."""
    try:
        with (folder / JOURNAL).open("rb") as journal:
            return b'"stabsearch"' in journal.readline(4096)
    except OSError:
        return False


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system frees the lock however the process ends."""
    if folder.exists() and not folder.is_dir():
        raise StabsearchError(f"{folder} is a file. Choose a new or empty folder for --out.")
    names = {path.name for path in folder.glob("*")} - _LITTER
    if names and _LOCK not in names and not is_sweep(folder):
        raise StabsearchError(
            f"{folder} holds something other than a sweep ({min(names)}), and was left as it is. "
            "Choose a new or empty folder for --out."
        )
    lock = FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise StabsearchError(
            f"Another stabsearch is running in {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise StabsearchError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        _remove_dead_drafts(folder)
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StabsearchError(
            f"Cannot write to {folder}: {error.strerror}. The finished trials are kept: free some "
            f"space, and run it again with --out {folder}"
        ) from None
    finally:
        lock.release()


def _remove_dead_drafts(folder: Path) -> None:
    """What a driver was writing when it was killed."""
    for draft in folder.glob(".*.*.draft"):
        with suppress(ValueError, PermissionError, OverflowError):
            try:
                os.kill(int(draft.suffixes[-2][1:]), 0)  # `report` may be at work beside us
            except ProcessLookupError:
                draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def progress_file(folder: Path) -> OnProgress:
    """Keeps progress.json up to date, about twice a second, for whatever watches from outside."""
    written = 0.0

    def write(progress: Progress) -> None:
        nonlocal written
        if time.monotonic() - written > 0.5:
            written = time.monotonic()
            write_atomically(folder / PROGRESS, json.dumps(asdict(progress)))

    return write
