"""The user's files that a sweep's trials read: modules, settings, data and checkpoints."""

import ast
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stabsearch.core.errors import UnlikeTrials
from stabsearch.core.secrets import SETTINGS_BYTES, SETTINGS_FILE, masked
from stabsearch.hook.opened import MOST_FILES
from stabsearch.store.journal import Journal
from stabsearch.store.records import Stamp

_MOST_SWITCH_BYTES = 32
# A larger file is read again only if its time has changed.
_SMALL_BYTES = 2**23
# Of all the larger files together. Those beyond it are known by their sizes and times.
_MOST_DIGESTED_BYTES = 2**30


def changed_inputs(journal: Journal, base_dir: Path) -> list[str]:
    return _changed(journal.inputs, base_dir, trusts_times=False)


class InputWatch:
    """Notes what each run reads, and stops the sweep if any of that changes under it."""

    def __init__(self, journal: Journal, base_dir: Path, *, allows_changes: bool) -> None:
        self._journal = journal
        self._base_dir = base_dir.resolve()
        self._allows_changes = allows_changes
        self._stamps = journal.inputs
        self._written: set[str] = set()

    def see(self, opened_files: Mapping[str, str]) -> None:
        before = dict(self._stamps)
        for path, use in opened_files.items():
            name = self._name_of(path)
            has_room = use == "imported" or len(self._stamps) < MOST_FILES
            if use == "written":  # a factory's own record
                self._written.add(name)
                self._stamps.pop(name, None)
            elif has_room and name not in self._stamps and name not in self._written:
                with suppress(OSError):
                    if not _is_a_switch(self._base_dir / name):
                        self._stamps[name] = _stamp_of(self._base_dir / name, self._room)
        if self._stamps != before:
            self._journal.inputs = self._stamps
        changed = _changed(self._stamps, self._base_dir, trusts_times=True)
        if changed and not self._allows_changes:
            raise UnlikeTrials(
                f"{changed[0]} changed while the sweep ran, so its trials would not be of one "
                "job. Put it back and run the same command, or choose another --out.",
                change=f"{changed[0]} changed while it ran",
            )

    @property
    def _room(self) -> int:
        sizes = (stamp.size for stamp in self._stamps.values() if stamp.digest)
        return _MOST_DIGESTED_BYTES - sum(size for size in sizes if size > _SMALL_BYTES)

    def _name_of(self, path: str) -> str:
        """From the config's folder, so that a project can be moved."""
        whole = Path(os.path.realpath(Path(path).parent), Path(path).name)
        is_inside = whole.is_relative_to(self._base_dir)
        return str(whole.relative_to(self._base_dir) if is_inside else whole)


def _changed(stamps: dict[str, Stamp], base_dir: Path, *, trusts_times: bool) -> list[str]:
    """A stamp whose file has only been touched is renewed."""
    changed = []
    for name, stamp in stamps.items():
        try:
            status = (base_dir / name).stat()
            is_untouched = (status.st_size, status.st_mtime_ns) == (stamp.size, stamp.modified_ns)
            if is_untouched and (trusts_times or stamp.size > _SMALL_BYTES):
                continue
            now = _stamp_of(base_dir / name, stamp.size if stamp.digest else 0)
        except OSError:
            # One from outside the project may lie elsewhere on this machine. A replay will tell.
            if not Path(name).is_absolute():
                changed.append(name)
            continue
        if now.digest is not None and now.digest == stamp.digest:
            stamps[name] = now
        else:
            changed.append(name)
    return changed


def _is_a_switch(path: Path) -> bool:
    """Whether it holds one value, as a file that pauses a job does. Replays judge those."""
    is_named_as_input = path.suffix == ".py" or SETTINGS_FILE.search(str(path))
    return not is_named_as_input and path.stat().st_size <= _MOST_SWITCH_BYTES


def _stamp_of(path: Path, room: int) -> Stamp:
    if not path.is_file():
        raise FileNotFoundError(path)
    status = path.stat()
    digest = None
    if status.st_size <= _SMALL_BYTES:
        digest = hashlib.sha256(_meaning_of(path)).hexdigest()[:12]
    elif status.st_size <= room:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return Stamp(size=status.st_size, modified_ns=status.st_mtime_ns, digest=digest)


def _meaning_of(path: Path) -> bytes:
    """The file's contents, without a module's comments and layout, and without secrets."""
    data = path.read_bytes()
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError, RecursionError):
            data = ast.unparse(ast.parse(data)).encode()
    elif len(data) <= SETTINGS_BYTES:
        data = masked(data.decode("latin-1")).encode()
    return data
