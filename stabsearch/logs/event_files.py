"""TensorBoard's event files, read as records: a step, and the scalars that were logged at it."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.tables import from_record

_PEEK = 200


def event_files_in(path: Path) -> list[Path]:
    """Oldest first: a name begins with its time."""
    found = path.rglob("*tfevents*") if path.is_dir() else [path] * ("tfevents" in path.name)
    return sorted((each for each in found if each.is_file()), key=lambda each: (each.name, each))


def read_run(path: Path) -> Iterator[Event]:
    """Of one file, or of a folder that holds one run."""
    runs = {
        file.parent
        for file in event_files_in(path)
        if any(event.loss is not None for event in islice(_twice(_File(file, path)), _PEEK))
    }
    if len(runs) > 1:
        names = ", ".join(sorted(str(each) for each in runs)[:5])
        raise StabsearchError(f"{path} holds {len(runs)} runs, such as {names}. Name one of them.")
    yield from _twice(EventFiles(path))


def _twice(source: "EventFiles | _File") -> Iterator[Event]:
    """The second call gives the last record."""
    yield from source.read()
    yield from source.read()


def tags_in(path: Path) -> list[str]:
    scalars = (islice(_File(file, path).scalars(), _PEEK) for file in event_files_in(path))
    return sorted({tag for each in scalars for _, tag, _ in each})


def loader_class() -> Any:
    with needing_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    return LegacyEventFileLoader


class EventFiles:
    """Follows a folder as it grows. With `only_new`, what earlier jobs wrote there is left out."""

    def __init__(self, path: Path, *, only_new: bool = False) -> None:
        self._path = path
        self._old = set(event_files_in(path)) if only_new else set()
        self._files: dict[Path, _File] = {}
        # Other ranks write their own folders, and other losses may be counted in epochs.
        self._followed: tuple[Path, str] | None = None

    def read(self) -> Iterator[Event]:
        for path in event_files_in(self._path):
            if path in self._old:
                continue
            if path not in self._files:
                self._files[path] = _File(path, self._path)
            for event in self._files[path].read():
                if event.loss is not None and not self._follows(path.parent, event.loss_name):
                    event.loss = None
                yield event

    def _follows(self, folder: Path, name: str) -> bool:
        own_folder, own_name = self._followed or (folder, name)
        if self._followed is None or (folder == own_folder and _rank(name) < _rank(own_name)):
            self._followed = folder, name
        return self._followed == (folder, name)


def _rank(name: str) -> int:
    return 9 if "+" in name or name == "train_runtime" else meaning(name)[1]


class _File:
    def __init__(self, path: Path, root: Path) -> None:
        self._loader = loader_class()(str(path))
        # Keras writes a validation folder beside its training one, with the same tags.
        is_held_out = meaning(f"{path.parent.name} loss")[0] == "validation_loss"
        self._prefix = "val/" * (is_held_out and root not in (path, path.parent))
        self._record: dict[str, float] = {}

    def scalars(self) -> Iterator[tuple[int, str, float]]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield event.step, value.tag, value.simple_value
                elif value.HasField("tensor"):
                    array = make_ndarray(value.tensor)
                    if array.size == 1 and array.dtype.kind == "f":
                        yield event.step, value.tag, array.item()

    def read(self) -> Iterator[Event]:
        """The last step's record may yet grow, so it waits for a call that brings nothing new."""
        is_quiet = True
        for step, tag, value in self.scalars():
            name = self._prefix + tag.removeprefix("train/")
            if self._record and (self._record["global_step"] != step or name in self._record):
                yield self._finished()
            self._record |= {name: value, "global_step": step}
            is_quiet = False
        if is_quiet and self._record:
            yield self._finished()

    def _finished(self) -> Event:
        record, self._record = self._record, {}
        event = from_record(record)
        if event.validation_is_nan:  # it is no filler here
            event.validation_is_nan, event.validation_loss = False, float("nan")
        return event
