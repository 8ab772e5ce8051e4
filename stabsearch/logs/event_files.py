"""TensorBoard's event files, read as records: a step, and the scalars that were logged at it."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.tables import from_record

_PEEK = 200
_OTHER_AXIS = re.compile(r" vs (?:samples|tokens|gigaflos)")  # Megatron logs each scalar twice
_TIME = re.compile(r"\d{10}\.\d+")


def event_files_in(path: Path) -> list[Path]:
    """Oldest first: a name begins with its time."""
    found = path.rglob("*tfevents*") if path.is_dir() else [path] * ("tfevents" in path.name)
    # `add_hparams` writes a run's final figures into a folder that is named by the time.
    found = [
        each
        for each in found
        if path in (each, each.parent) or not _TIME.fullmatch(each.parent.name)
    ]
    return sorted((each for each in found if each.is_file()), key=lambda each: (each.name, each))


def read_run(path: Path) -> Iterator[Event]:
    """Of one file, or of a folder that holds one run."""
    runs = {
        file.parent
        for file in event_files_in(path)
        if any(
            event.loss is not None for event in islice(_File(file, path).read(ended=True), _PEEK)
        )
    }
    if len(runs) > 1:
        names = ", ".join(sorted(str(each) for each in runs)[:5])
        raise StabsearchError(f"{path} holds {len(runs)} runs, such as {names}. Name one of them.")
    yield from EventFiles(path).read(ended=True)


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
        # Other ranks write folders of their own.
        self._followed: Path | None = None
        self._step = -1

    def read(self, *, ended: bool) -> Iterator[Event]:
        for path in event_files_in(self._path):
            if path in self._old:
                continue
            if path not in self._files:
                self._files[path] = _File(path, self._path)
            for event in self._files[path].read(ended=ended):
                if event.loss is not None:
                    self._followed = self._followed or path.parent
                    if path.parent != self._followed:
                        continue
                    if event.step is not None:
                        event.restarts, self._step = event.step < self._step, event.step
                yield event


class _File:
    def __init__(self, path: Path, root: Path) -> None:
        self._loader = loader_class()(str(path))
        self._folder, self._is_below_root = path.parent.name, root not in (path, path.parent)
        self._record: dict[str, float] = {}
        self._steps: dict[str, int] = {}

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

    def read(self, *, ended: bool) -> Iterator[Event]:
        """The last step's record may yet grow, so it waits for the end or for a quiet call."""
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
        """`add_scalars` and Keras write a folder for each curve, with the same tag in each."""
        stem = tag.replace("/", "_") + "_"
        if self._folder.startswith(stem) and "loss" in tag.lower():
            return f"{self._folder.removeprefix(stem)} loss"
        is_held_out = meaning(f"{self._folder} loss")[0] == "validation_loss"
        return "val/" * (is_held_out and self._is_below_root) + tag.removeprefix("train/")

    def _finished(self) -> Event:
        record, self._record = self._record, {}
        event = from_record(record)
        if event.loss is not None and (step := event.count) is not None:
            is_behind = step < max(self._steps.values(), default=0)
            if (
                is_behind
                and step > self._steps.get(event.loss_name, -1)
                and math.isfinite(event.loss)
            ):
                event.loss = None  # it is counted in epochs, beside one in steps
            elif step:
                event.step = step
            else:
                event.count = None  # a writer that is given no step writes 0
            self._steps[event.loss_name] = step
        if event.validation_is_nan:  # it is no filler here
            event.validation_is_nan, event.validation_loss = False, float("nan")
        return event
