"""TensorBoard's event files, read as records: a step, and the scalars that were logged at it."""

import math
import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.records import from_record

_PEEK = 200
_OTHER_AXIS = re.compile(r" vs (?:samples|tokens|gigaflos)")  # Megatron logs each scalar twice
# A record has its length in 8 bytes, and a checksum of 4 bytes after that and after its data.
_HEADER, _FRAME = 12, 16
_TIME = re.compile(r"\d{10}\.\d+")


def event_files_in(path: Path) -> list[Path]:
    """Return the event files at a path, oldest first: a name begins with its time."""
    paths = path.rglob("*tfevents*") if path.is_dir() else [path]
    found = [each for each in paths if "tfevents" in each.name and each.is_file()]
    # `add_hparams` writes a run's final figures into a folder that is named by the time.
    curves = [
        each
        for each in found
        if path in (each, each.parent) or not _TIME.fullmatch(each.parent.name)
    ]
    return sorted(curves, key=lambda each: (each.name, each))


def tags_in(path: Path) -> list[str]:
    scalars = (islice(_File(file, path).scalars(), _PEEK) for file in event_files_in(path))
    return sorted({tag for each in scalars for _, tag, _ in each})


def loader_class() -> Any:
    with needing_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    return RawEventFileLoader


class EventFiles:
    """Follows a folder as it grows. With `only_new`, what earlier jobs wrote there is left out."""

    def __init__(self, path: Path, *, only_new: bool = False) -> None:
        self._path = path
        self._old = set(event_files_in(path)) if only_new else set()
        self._files: dict[Path, _File] = {}
        # The last step of each run.
        self._steps: dict[str, int] = {}

    def read(self, *, ended: bool) -> Iterator[Event]:
        for path in event_files_in(self._path):
            if path in self._old:
                continue
            if path not in self._files:
                self._files[path] = _File(path, self._path)
            for event in self._files[path].read(ended=ended):
                if event.loss is not None and event.step is not None:
                    event.restarts = event.step < self._steps.get(event.run, -1)
                    self._steps[event.run] = event.step
                yield event

    def refuse_damage(self) -> None:
        """Call it after the last read, which stops without a word at a damaged record."""
        for path, file in self._files.items():
            if file.is_damaged():
                raise StabsearchError(
                    f"{path} is damaged at byte {file.bytes_read:,}, so the rest of its run cannot "
                    "be judged. Copy it again, or give the job's printed log."
                )


class _File:
    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self._loader = loader_class()(str(path))
        # A running job may add to it meanwhile.
        self._first_size = path.stat().st_size
        self.bytes_read = 0
        folder = Path() if path == root else path.parent.relative_to(root)
        self._folder_name = path.parent.name
        self._is_held_out = folder != Path() and _holds_validation(path.parent)
        # A folder may hold just one curve of the run in the folder above.
        self._run_above = folder.parent.as_posix()
        is_one_curve = self._is_held_out or self._folder_name in ("train", "training")
        self._run = self._run_above if is_one_curve else folder.as_posix()
        self._record: dict[str, float] = {}
        self._steps: dict[str, int] = {}

    def scalars(self) -> Iterator[tuple[int, str, float]]:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.util.tensor_util import make_ndarray

        for record in self._loader.Load():
            self.bytes_read += len(record) + _FRAME
            event = event_pb2.Event.FromString(record)
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield event.step, value.tag, value.simple_value
                elif value.HasField("tensor"):
                    array = make_ndarray(value.tensor)
                    if array.size == 1 and array.dtype.kind == "f":
                        yield event.step, value.tag, array.item()

    def is_damaged(self) -> bool:
        """Whether more is left unread than a record that was cut off, as by a kill."""
        from tensorboard.summary.writer.record_writer import masked_crc32c

        with self._path.open("rb") as file:
            file.seek(self.bytes_read)
            header = file.read(_HEADER)
        if len(header) < _HEADER or not any(header):
            return False
        length, checksum = struct.unpack("<QI", header)
        is_whole = self.bytes_read + length + _FRAME <= self._first_size
        return bool(is_whole or checksum != masked_crc32c(header[:8]))

    def read(self, *, ended: bool) -> Iterator[Event]:
        """Give each new step's record. The last may yet grow, so it awaits the end or a lull."""
        is_quiet = True
        for step, tag, value in self.scalars():
            if _OTHER_AXIS.search(tag):
                continue
            name = self._name(tag)
            # A Trainer's closing summary has the step of its last loss.
            is_another = name in self._record or name == "train_runtime"
            if self._record and (self._record["global_step"] != step or is_another):
                yield self._finished()
            self._record |= {name: value, "global_step": step}
            is_quiet = False
        if (is_quiet or ended) and self._record:
            yield self._finished()

    def _name(self, tag: str) -> str:
        """Return a tag's metric. `add_scalars` and Keras tell curves apart by their folders."""
        stem = tag.replace("/", "_") + "_"
        if self._folder_name.startswith(stem) and "loss" in tag.lower():
            self._run = self._run_above
            return f"{self._folder_name.removeprefix(stem)} loss"
        name = tag.removeprefix("train/")
        return f"val/{name}" if self._is_held_out else name

    def _finished(self) -> Event:
        record = self._record
        self._record = {}
        event = from_record(record)
        event.run = self._run
        if event.loss is not None and event.count is not None:
            self._place(event, event.count)
        if event.validation_is_nan:  # it is no filler here
            event.validation_is_nan = False
            event.validation_loss = math.nan
        if not math.isfinite(event.validation_loss or 0):  # its file may be read before the loss's
            event.step = event.count
        return event

    def _place(self, event: Event, step: int) -> None:
        is_behind = self._steps.get(event.loss_name, -1) < step < max([0, *self._steps.values()])
        if is_behind and math.isfinite(event.loss or 0):
            event.loss = None  # it is counted in epochs, beside one in steps
        elif step:
            event.step = step
        else:
            event.count = None  # a writer that is given no step writes 0
        self._steps[event.loss_name] = step


def _holds_validation(folder: Path) -> bool:
    """Whether it holds validation curves. With no training files beside it, `test` is a run."""
    if meaning(f"{folder.name} loss")[0] != "validation_loss":
        return False
    beside = [each.name for each in folder.parent.iterdir()]
    return any(name in ("train", "training") or "tfevents" in name for name in beside)
