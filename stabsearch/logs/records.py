"""A table's row or a JSON object, read as one event for each run that it holds.

Trackers export several runs in two shapes. A *wide* record has columns for each run, such as
`baseline - train/loss`. A *long* one names a single metric in one cell and gives its value in
another.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from stabsearch.logs.events import Event, Signal
from stabsearch.logs.fields import AVERAGE, PART, meaning, to_event
from stabsearch.logs.numerals import to_number
from stabsearch.logs.text import is_trainer_record

MISSING = (None, "", "NA", "N/A", "#N/A", "null", "None")
# The columns of TensorBoard's download of one scalar, which does not say what the scalar is.
ONE_SCALAR = ("Wall time", "Step", "Value")
_SPLIT_KEYS = ("split", "mode", "phase", "stage")
_KEY = re.compile(r"(?i)(?:metric[ _.]?)?(?:key|name)|metric|tag|variable")
_VALUE = re.compile(r"(?i)(?:metric[ _.]?)?value")
_OF_WANDB = re.compile(r"(?P<run>.+) - (?P<metric>[^=:]+)")
_IN_A_FOLDER = re.compile(r"(?i)(?P<run>.+?)/(?P<metric>(?:train(?:ing)?[/_ ])?loss|loss/train)")
# These are parts of one job, whose losses compete.
_PLAYER = re.compile(r"(?i)[dg]|gen|generator|disc?|discriminator|actor|critic|policy|value")
_NUMBERED = re.compile(
    r"(?i)(?<![a-z])(?:run|seed|fold|trial|exp|experiment|version)"
    r"(?:[ _=-]?\d+|[ _-][a-z](?![a-z]))"
)
_RANGE = re.compile(r"(?i).*__(?:min|max)")
# A repeated name, as pandas and `Table` number it.
_REPEATED = re.compile(r"(.+)\.\d+")


@dataclass(frozen=True)
class Layout:
    """What the names of a record's fields say about its shape."""

    # For each column that is read, the name of the metric in it.
    metrics: Mapping[str, str]
    # In a wide record, each run's columns, with those that the runs share.
    runs: Mapping[str, tuple[str, ...]]
    # In a long record, the columns of the metric's name and of its value.
    key: str | None = None
    value: str | None = None


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...]) -> Layout:
    metrics = {name: name for name in names if meaning(name)[0] and not _RANGE.fullmatch(name)}
    roles = {meaning(name)[0] for name in metrics}
    values = [name for name in names if _VALUE.fullmatch(name)]
    if values and "loss" not in roles and roles & {"count", "epoch"}:
        # A column `name` beside a column `key` is the run's.
        keys = sorted(filter(_KEY.fullmatch, names), key=lambda name: name.lower() == "name")
        if keys:
            return Layout(metrics, {}, keys[0], values[0])
        if is_one_scalar(names):
            return Layout(metrics | {values[0]: "loss"}, {})
    return _wide_layout(names) or Layout(metrics, {})


def is_one_scalar(names: tuple[str, ...]) -> bool:
    return {name.lower().replace("_", " ") for name in names} == {*map(str.lower, ONE_SCALAR)}


def _wide_layout(names: tuple[str, ...]) -> Layout | None:
    metrics = {}
    owners = {}
    numbers = {name: number for number, name in enumerate(names, 1)}
    for name in names:
        run, metric = _run_and_metric(name, numbers)
        if meaning(metric)[0] and not _RANGE.fullmatch(name):
            metrics[name] = metric
            owners[name] = run
    runs_with_loss = {owners[name] for name in metrics if meaning(metrics[name])[0] == "loss"}
    if "" in runs_with_loss:  # the others are its parts
        return None
    if len(runs_with_loss) < (1 if any(map(_OF_WANDB.fullmatch, metrics)) else 2):
        return None
    columns = defaultdict(list)
    for name, run in owners.items():
        columns[run].append(name)
    shared = columns.pop("", [])
    return Layout(metrics, {run: (*shared, *own) for run, own in columns.items()})


def _run_and_metric(name: str, numbers: Mapping[str, int]) -> tuple[str, str]:
    """Split the name of a column. `numbers` has each column's number, by its name."""
    if found := _OF_WANDB.fullmatch(name):
        return found["run"], found["metric"]
    found = _IN_A_FOLDER.fullmatch(name)
    if found and not _PLAYER.fullmatch(found["run"]):
        is_in_a_run = "train" in found["metric"].lower() or meaning(name) == ("loss", PART)
        if is_in_a_run:
            return found["run"], found["metric"]
    if found := _NUMBERED.search(name):
        return found[0], name.replace(found[0], "").strip("_/ -()")
    repeated = _REPEATED.fullmatch(name)
    first = repeated[1] if repeated and repeated[1] in numbers else name
    if f"{first}.1" in numbers and meaning(first)[0] in ("loss", "validation_loss"):
        return f"column {numbers[name]}", first
    return "", name


def read_record(record: Mapping[str, Any]) -> list[Event]:
    layout = layout_of(tuple(record))
    if layout.key and layout.value:
        return _read_long(record, layout.key, layout.value)
    if not layout.runs:
        return [from_record(record, layout.metrics)]
    events = []
    for run, columns in layout.runs.items():
        if len(layout.runs) > 1:
            # An empty cell is a step at which only another run logged, as after this one's end.
            columns = tuple(name for name in columns if record.get(name) not in MISSING)
        own = {layout.metrics[name]: record[name] for name in columns}
        event = from_record(own)
        event.run = run
        events.append(event)
    return events


def _read_long(record: Mapping[str, Any], key: str, value: str) -> list[Event]:
    metric = str(record[key])[:200]
    if meaning(metric)[0] in ("", "count", "epoch"):
        return []
    cells = {name: cell for name, cell in record.items() if name not in (key, value)}
    # MLflow's database keeps a NaN as a 0 with a flag.
    is_nan = str(cells.pop("is_nan", "")).lower() in ("1", "true", "t")
    event = from_record(cells | {metric: math.nan if is_nan else record[value]})
    event.metric = metric
    return [event]


def from_record(record: Mapping[str, Any], metrics: Mapping[str, str] | None = None) -> Event:
    """Read the record of one run. `metrics` is that of its layout."""
    if metrics is None:
        metrics = {name: name for name in record if meaning(name)[0]}
    numbers = []
    missing_ranks = []
    for column, name in metrics.items():
        number = to_number(record[column])
        if number is not None:
            numbers.append((name, number))
        elif meaning(name)[0] == "loss" and record[column] in MISSING:
            missing_ranks.append(meaning(name)[1])
    event = to_event(numbers, validating=_is_validating(record))
    if event.loss is None:
        event.blank = bool(missing_ranks) and event.validation_loss is None
    elif missing_ranks and min(missing_ranks) < AVERAGE:  # the total is missing beside its parts
        event.blank = "+" in event.loss_name or meaning(event.loss_name)[1] == PART
    event.record = record
    event.hides_nan = event.loss_name == "loss" and is_trainer_record(" ".join(record))
    if "train_runtime" in record:
        event.loss_name = "train_runtime"
    if isinstance(reason := record.get("broke"), str):
        is_diverged = record.get("outcome") == "diverged"
        event.signal = Signal("diverged" if is_diverged else "nonfinite", reason)
    return event


def _is_validating(record: Mapping[str, Any]) -> bool:
    for key in _SPLIT_KEYS:
        if key in record:
            return meaning(f"{record[key]} loss"[-40:])[0] == "validation_loss"
    return False


class LongRows:
    """Joins the rows that a long table has for one step, such as a loss and its gradient norm."""

    def __init__(self) -> None:
        self._held: Event | None = None

    def feed(self, events: list[Event]) -> list[Event]:
        ready = []
        for event in events:
            if self._held and _are_of_one_step(self._held, event):
                self._held = _joined(self._held, event)
                continue
            ready += self.close()
            if event.metric:
                self._held = event
            else:
                ready.append(event)
        return ready

    def close(self) -> list[Event]:
        held = self._held
        self._held = None
        return [held] if held else []


def _are_of_one_step(held: Event, event: Event) -> bool:
    if not (event.metric and event.record and held.record) or event.metric in held.record:
        return False
    shared = (name for name in event.record if name != event.metric and "time" not in name.lower())
    return all(held.record.get(name) == event.record[name] for name in shared)


def _joined(held: Event, event: Event) -> Event:
    joined = from_record({**(held.record or {}), **(event.record or {})})
    source = event if held.loss is None else held
    joined.line = source.line
    joined.text = source.text
    joined.metric = source.metric
    return joined
