"""Carry the user's code to nodes that cannot see it.

Ray's own `working_dir` takes one folder, leaves out whatever git ignores, and copies even where
the nodes share a file system, which would hide large data that lies beside the code.
"""

import hashlib
import io
import os
import site
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from stabsearch.config.placeholders import scripts_in
from stabsearch.core.command import Command
from stabsearch.executors.base import WorkerSetup
from stabsearch.processes.child import PACKAGE

MAX_BYTES = 100 * 2**20
MAX_FILES = 20_000
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages"}
# What marks a folder as an environment or a sweep.
_MARKERS = {"pyvenv.cfg", "conda-meta", "study.log"}


@dataclass(frozen=True, kw_only=True)
class Project:
    # Its search path holds the user's own folders only: a node has its own installed packages.
    setup: WorkerSetup
    # The factory's file, or the scripts that a command names.
    entry_files: list[Path]
    folders: list[Path]
    code: list[Path]
    digest: str

    @classmethod
    def of(cls, setup: WorkerSetup) -> Self:
        installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
        own = [
            entry
            for entry in setup.search_path
            if Path(entry).is_dir() and not any(map(Path(entry).is_relative_to, installed))
        ]
        entry_files = _entry_files(setup)
        folders = [setup.base_dir, *(file.parent for file in entry_files)]
        searched = dict.fromkeys([*folders, *map(Path, own)])
        found = (path for folder in searched for path in _files(folder) if path.suffix == ".py")
        code = sorted({*found, *(Path(os.path.normpath(file)) for file in entry_files)})
        return cls(
            setup=replace(setup, search_path=own),
            entry_files=entry_files,
            folders=folders,
            code=code,
            digest=_digest(code),
        )

    def is_here(self) -> bool:
        """Whether this node sees the same code at the same paths."""
        folders = [*self.folders, self.setup.directory]
        return all(map(os.path.isdir, folders)) and _digest(self.code) == self.digest

    def pack(self) -> tuple[bytes, list[Path]]:
        """The code and the smallest of the files beside it, and those that were left behind."""
        others = {path for folder in self.folders for path in _files(folder)} - set(self.code)
        archive = io.BytesIO()
        room = MAX_BYTES
        left = []
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
            for path in [*self.code, *sorted(others, key=_size)]:
                room -= _size(path)
                if room < 0:
                    left.append(path)
                else:
                    with suppress(OSError):
                        packed.write(path)
        return archive.getvalue(), left

    def unpacked(self, archive: bytes, root: Path) -> WorkerSetup:
        """Unpack the archive below `root`, where every path keeps its place. Return that setup."""

        def moved(path: Path | str) -> Path:
            return root / os.path.normpath(path).lstrip("/")

        with zipfile.ZipFile(io.BytesIO(archive)) as packed:
            for member in packed.infolist():
                Path(packed.extract(member, root)).chmod(member.external_attr >> 16 & 0o777)
        factory = self.setup.factory
        if isinstance(factory, Command):
            argv = (str(moved(w)) if Path(w) in self.entry_files else w for w in factory.argv)
            factory = replace(factory, argv=tuple(argv))
        elif isinstance(factory, str) and self.entry_files:
            factory = str(moved(factory))
        setup = replace(
            self.setup,
            factory=factory,
            base_dir=moved(self.setup.base_dir),
            directory=moved(self.setup.directory),
            search_path=[str(moved(entry)) for entry in self.setup.search_path],
        )
        for folder in (setup.base_dir, setup.directory):
            folder.mkdir(parents=True, exist_ok=True)
        return setup


def _entry_files(setup: WorkerSetup) -> list[Path]:
    if isinstance(setup.factory, Command):
        return scripts_in(setup.factory, setup.base_dir)
    source = setup.factory.rpartition(":")[0] if isinstance(setup.factory, str) else ""
    return [Path(source)] if source.endswith(".py") else []


def _files(folder: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, children, names in os.walk(os.path.normpath(folder)):
            foreign = Path(parent) == PACKAGE or _MARKERS.intersection([*names, *children])
            if foreign and Path(parent) != folder:
                children.clear()
                continue
            children[:] = sorted(n for n in children if n[0] != "." and n not in _NOT_SOURCE)
            yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")

    return filter(os.path.isfile, islice(walk(), MAX_FILES))


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()
