"""One job's snapshot files, in a folder that other jobs may share.

Each start of a job has a name of its own: eight digits for its command, which a resumed job
inherits, and eight at random. A running job holds a lock on each of its files. A job whose state
has gone into a checkpoint leaves a marker, since a resume may then ask for its files.
"""

import atexit
import fcntl
import gc
import os
import re
import shutil
import sys
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from stabsearch.guard import ranks
from stabsearch.guard.model_state import Contents

_DIGITS = 8
_OURS = re.compile(
    r"snapshot-([0-9a-f]{8}|[0-9a-f]{16})(-rank\d+of\d+-step\d+\.(pt|part)|\.checkpointed)"
)


def new_name(resumed: str | None) -> str:
    command = repr([str(Path.cwd()), sys.argv, os.environ.get("SLURM_ARRAY_TASK_ID")])
    family = resumed[:_DIGITS] if resumed else f"{zlib.crc32(command.encode()):08x}"
    return family + uuid.uuid4().hex[:_DIGITS]


class SnapshotFolder:
    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._name = name
        self._locked: dict[int, BinaryIO] = {}
        self._is_checkpointed = False
        self._pid = os.getpid()
        # One rank cannot tell whether another will save the guard's state.
        if ranks.world_size() == 1:
            atexit.register(self._delete_unless_checkpointed)

    def write(self, step: int, contents: Contents) -> None:
        path = self._file(self._name, step)
        unfinished = path.with_suffix(".part")
        self._path.mkdir(parents=True, exist_ok=True)
        self._locked[step] = unfinished.open("wb", buffering=0)
        with suppress(OSError):  # where there are no locks, every job counts as running
            fcntl.flock(self._locked[step], fcntl.LOCK_EX | fcntl.LOCK_NB)
        torch.save(contents, unfinished)
        unfinished.replace(path)

    def read(self, step: int) -> Contents:
        contents: Contents = torch.load(self._file(self._name, step), mmap=True, weights_only=True)
        return contents

    def delete(self, step: int) -> None:
        path = self._file(self._name, step)
        if step in self._locked:
            self._locked.pop(step).close()
        _delete([path, path.with_suffix(".part")])

    def inherit(self, name: str, step: int) -> bool:
        """Take a file of the job that is resumed, and say whether it was there.

        That job keeps its own link: it may still be running, or be resumed again.
        """
        theirs = self._file(name, step)
        try:
            os.link(theirs, self._file(self._name, step))
        except OSError:
            try:
                shutil.copyfile(theirs, self._file(self._name, step))
            except OSError:
                self.delete(step)
                return False
        return True

    def note_checkpoint(self) -> None:
        """Keep this job's files for a resume. They supersede those of its earlier starts."""
        if self._is_checkpointed:
            return
        self._is_checkpointed = True
        with suppress(OSError):
            self._marker(self._name).touch()
        self.delete_stale(earlier_starts=True)

    def delete_stale(self, *, earlier_starts: bool = False) -> None:
        """Delete the files of jobs that have ended, unless a checkpoint may still ask for them.

        With `earlier_starts`, the checkpoints of this job's own command no longer count.
        """
        others = {name: files for name, files in self._jobs().items() if name != self._name}
        if others:
            gc.collect()  # a guard that this process has dropped may still hold its locks
        for name, files in others.items():
            # A name of eight digits is from a release that left no markers.
            may_be_resumed = len(name) == _DIGITS or self._marker(name) in files
            is_superseded = earlier_starts and name[:_DIGITS] == self._name[:_DIGITS]
            if (is_superseded or not may_be_resumed) and not any(map(_is_locked, files)):
                _delete(files)

    def release(self) -> None:
        """Let other jobs treat this one as ended."""
        while self._locked:
            self._locked.popitem()[1].close()

    def finish(self) -> None:
        """Delete what was kept for a resume, since the job is complete."""
        _delete([self._marker(self._name)])
        self.delete_stale(earlier_starts=True)

    def _delete_unless_checkpointed(self) -> None:
        if os.getpid() == self._pid and not self._is_checkpointed:
            self.release()
            _delete(self._jobs().get(self._name, []))

    def _jobs(self) -> dict[str, list[Path]]:
        jobs = defaultdict(list)
        with suppress(OSError):
            for path in self._path.iterdir():
                if match := _OURS.fullmatch(path.name):
                    jobs[match[1]].append(path)
        return jobs

    def _marker(self, name: str) -> Path:
        return self._path / f"snapshot-{name}.checkpointed"

    def _file(self, name: str, step: int) -> Path:
        rank = f"rank{ranks.rank()}of{ranks.world_size()}"
        return self._path / f"snapshot-{name}-{rank}-step{step}.pt"


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # which another rank has just deleted
    return False


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
