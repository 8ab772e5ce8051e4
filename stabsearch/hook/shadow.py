"""A copy-on-write view of the file system, in which a trial sees its own writes and no one else.

A changed file is kept in a scratch folder under its full path, and a deleted one leaves a mark.
All of that is on disk, so the processes of a trial share one view. These methods use the real
file system: `files.py` calls them with its wrappers switched off.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import Literal

# A module's import or a cached function; the factory's call; and all that comes after it.
Phase = Literal["loading", "building", "training"]
# What is written: a record's text or its next lines, a folder or binary data, or a model's state.
Content = Literal["text", "lines", "data", "state"]
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_MOST_LINKS = 40


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


class Shadow:
    def __init__(self, folder: str, writable: list[str], lenient: list[str], began: float) -> None:
        """Writes within `writable` are real. So are those within `lenient`, unless they would leave
        a checkpoint or lose what a file held at the time `began`. All paths are resolved ones."""
        self._folder = folder
        self._copies = os.path.join(folder, "copies")
        self._marks = os.path.join(folder, "deleted")
        self._has_links = os.path.join(folder, "has-links")
        self._writable = writable
        self._lenient = lenient
        self._began = began
        self.phase: Phase = "training"

    @property
    def is_empty(self) -> bool:
        return not os.access(self._folder, os.F_OK)

    def allow(self, folders: list[str]) -> None:
        self._writable = [*self._writable, *folders]

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def resolved(self, path: str, *, follow: bool = True) -> str:
        """The user's path for it, even where a `chdir` or a listing has led into the copies."""
        parent, name = os.path.split(path.rstrip("/") or path)
        if not (follow or name in ("", ".", "..")):
            return os.path.join(self.resolved(parent or "."), name)
        if os.access(self._has_links, os.F_OK):
            return self._following_links(os.path.join(os.getcwd(), path), _MOST_LINKS)
        return os.path.realpath(path).removeprefix(self._copies) or "/"

    def _following_links(self, path: str, most: int) -> str:
        """As `realpath`, with the links that the trial sees."""
        real = "/"
        for name in path.removeprefix(self._copies).split("/"):
            parent = real
            real = os.path.normpath(os.path.join(real, name))
            seen = self.for_reading(real)
            if most and os.path.islink(seen):
                real = self._following_links(os.path.join(parent, os.readlink(seen)), most - 1)
        return real

    def note_link(self) -> None:
        """The trial is making a link, so from now on paths are searched for those of its own."""
        os.makedirs(self._has_links, exist_ok=True)

    def has_changed(self, real: str) -> bool:
        """Whether the trial has written or deleted anything in this folder."""
        return os.path.isdir(self._copy_of(real))

    def for_reading(self, real: str) -> str:
        copy = self._copy_of(real)
        is_merged = os.path.isdir(real) and os.path.isdir(copy)
        if self._is_deleted(real) or (os.path.lexists(copy) and not is_merged):
            return copy
        return real

    def for_writing(self, real: str, content: Content = "text", *, truncates: bool = False) -> str:
        """Where to write, with the file's contents there unless they are to be truncated."""
        if not self._protects(real, content):
            return real
        seen = self.for_reading(real)
        copy = self._new_copy_of(real)
        if seen == real and os.path.isdir(real):
            os.makedirs(copy, exist_ok=True)
        elif seen == real and os.path.lexists(real) and not truncates:
            shutil.copy2(real, copy, follow_symlinks=False)
        return copy

    def for_creating(self, real: str, content: Content = "data") -> str:
        """Where to make a folder or a link. A name that is taken is left to fail by itself."""
        seen = self.for_reading(real)
        return seen if os.path.lexists(seen) else self.for_writing(real, content)

    def entries(self, real: str) -> list[os.DirEntry[str]]:
        seen = self.for_reading(real)
        copy = self._copy_of(real)
        found = {
            entry.name: entry
            for entry in os.scandir(seen)
            if seen == copy or not self._is_marked(entry.path)
        }
        if seen == real and os.path.isdir(copy):
            for entry in os.scandir(copy):
                if not (entry.name in found and entry.is_dir()):
                    found[entry.name] = entry
        return list(found.values())

    def delete(self, real: str, *, is_folder: bool) -> None:
        remove = os.rmdir if is_folder else os.unlink
        seen = self.for_reading(real)
        copy = self._copy_of(real)
        if not (os.path.lexists(seen) and self._protects(real)):
            remove(seen)
            return
        if is_folder and self.entries(real):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), real)
        if not is_folder and os.path.isdir(seen) and not os.path.islink(seen):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), real)
        if os.path.lexists(copy):
            remove(copy)
        self._mark_deleted(real)

    def move(self, source: str, target: str) -> None:
        os.lstat(self.for_reading(source))  # raises if there is none
        if source == target:
            return
        content: Content = "data" if is_within(source, self._writable) else "text"
        if not (self._protects(source) or self._protects(target, content)):
            _move(source, target)
            return
        is_real = not self._protects(source)
        origin = source if is_real else self._copy_whole(source)
        if is_within(target, self._writable):
            _move(origin, target)
        else:
            _move(origin, self._new_copy_of(target))
            self._mark_deleted(target)
        if not is_real:
            self._mark_deleted(source)

    def _protects(self, real: str, content: Content = "text") -> bool:
        if is_within(real, self._writable):
            return False
        exists = os.path.lexists(real)
        if exists and not (os.path.isfile(real) or os.path.isdir(real) or os.path.islink(real)):
            return False  # a pipe or a device holds nothing
        if not is_within(real, self._lenient) or self.for_reading(real) != real:
            return True
        if not os.path.isdir(os.path.dirname(real)):
            return True  # its folder is the trial's own
        if self._may_be_a_checkpoint(real, content):
            return True
        if not exists or content == "lines":
            return False
        return self.has_changed(real) or self._holds_old_data(real)

    def _may_be_a_checkpoint(self, real: str, content: Content) -> bool:
        """Before training, binary data is more likely a download."""
        if self.phase == "loading":
            return False
        is_state = content == "state" or real.endswith(CHECKPOINT_SUFFIXES)
        return is_state or (content == "data" and self.phase == "training")

    def _holds_old_data(self, real: str) -> bool:
        status = os.lstat(real)
        if status.st_mtime < self._began and status.st_size > 0:
            return True
        is_folder = os.path.isdir(real) and not os.path.islink(real)
        return is_folder and any(self._holds_old_data(entry.path) for entry in os.scandir(real))

    def _copy_of(self, real: str) -> str:
        return self._copies + real

    def _new_copy_of(self, real: str) -> str:
        """Makes the copy's folder, if the trial sees one there."""
        copy = self._copy_of(real)
        if os.path.isdir(self.for_reading(os.path.dirname(real))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy

    def _copy_whole(self, real: str) -> str:
        seen = self.for_reading(real)
        copy = self._new_copy_of(real)
        if seen == real and os.path.isdir(real) and not os.path.islink(real):
            os.makedirs(copy, exist_ok=True)
            for entry in self.entries(real):
                self._copy_whole(os.path.join(real, entry.name))
        elif seen == real:
            shutil.copy2(real, copy, follow_symlinks=False)
        return copy

    def _mark_of(self, real: str) -> str:
        return os.path.join(self._marks, hashlib.sha256(os.fsencode(real)).hexdigest())

    def _mark_deleted(self, real: str) -> None:
        if os.path.lexists(real):
            os.makedirs(self._mark_of(real), exist_ok=True)
            self._new_copy_of(real)

    def _is_marked(self, real: str) -> bool:
        return os.access(self._mark_of(real), os.F_OK)

    def _is_deleted(self, real: str) -> bool:
        return os.access(self._marks, os.F_OK) and any(map(self._is_marked, _and_parents(real)))


def _and_parents(path: str) -> Iterator[str]:
    while path != "/":
        yield path
        path = os.path.dirname(path)


def _move(source: str, target: str) -> None:
    """Move a file, also where one file system to the user is two to a trial."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)
