"""Records with structure: JSON Lines, indented JSON such as trainer_state.json, and CSV."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from stabsearch.logs.events import Event, Signal
from stabsearch.logs.fields import AVERAGE, PART, meaning, to_event
from stabsearch.logs.numerals import Numerals, to_number
from stabsearch.logs.text import is_trainer_record

_MEMBER = re.compile(r'"([^"]{1,200})"\s*:\s*(.*?),?$')
_COLUMN = re.compile(r"[^={}]{0,200}")
# A loss with its value, as against a name such as "mAP_0.5:0.95" or "Unnamed: 0".
_LOSS_WITH_VALUE = re.compile(r"(?i)loss\w*\s*:(?![a-z])|loss[\s:]+(?:[-\d]|nan|inf)")
_MAX_MEMBERS = 2000
_SPLIT_KEYS = ("split", "mode", "phase", "stage")
_MISSING = (None, "", "NA", "N/A", "#N/A", "null", "None")


def from_record(record: Mapping[str, Any]) -> Event:
    numbers = [(name, to_number(value)) for name, value in record.items() if meaning(name)[0]]
    split = next((record[key] for key in _SPLIT_KEYS if key in record), "")
    event = to_event(
        ((name, value) for name, value in numbers if value is not None),
        validating=meaning(f"{split} loss"[-40:])[0] == "validation_loss",
    )
    missing = [meaning(name) for name, _ in numbers if record[name] in _MISSING]
    ranks = [rank for role, rank in missing if role == "loss"]
    if event.loss is None:
        event.blank = bool(ranks) and event.validation_loss is None
    elif ranks and min(ranks) < AVERAGE:  # the total is missing beside its parts
        event.blank = "+" in event.loss_name or meaning(event.loss_name)[1] == PART
    event.columns = frozenset(name for name, value in record.items() if value not in _MISSING)
    event.hides_nan = event.loss_name == "loss" and is_trainer_record(" ".join(record))
    if "train_runtime" in record:
        event.loss_name = "train_runtime"
    if isinstance(reason := record.get("broke"), str):
        event.signal = Signal(
            "diverged" if record.get("outcome") == "diverged" else "nonfinite", reason
        )
    return event


def read_json(line: str) -> list[Event]:
    """Nothing, unless the line is a JSON document that holds a loss."""
    try:
        events = [from_record(record) for record in _records(json.loads(line.rstrip(",")))]
    except (ValueError, RecursionError):
        return []
    return [
        event
        for event in events
        if event.loss is not None
        or event.validation_loss is not None
        or event.blank
        or event.signal
    ]


def _records(document: Any) -> Iterator[dict[str, Any]]:
    if isinstance(document, dict) and "log_history" in document:
        document = document["log_history"]
    for record in document if isinstance(document, list) else [document]:
        if isinstance(record, dict):
            yield dict(_flatten(record, ""))


def _flatten(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            wrapper = name in ("metrics", "data", "values", "logs")
            yield from _flatten(value, prefix if wrapper else f"{prefix}{name}/")
        else:
            yield (prefix + name)[-200:], value


class IndentedJson:
    """Reads a list's objects a line at a time, so a file of any size or a torn one will do."""

    def __init__(self) -> None:
        self._members: dict[str, Any] | None = None
        self._path: list[str] = []

    def read(self, line: str) -> list[Event] | None:
        """None where the line is no part of such an object."""
        if line in ("{", "[{", "}, {"):
            events = self.close() if line == "}, {" else []
            self._members, self._path = {}, []
            return events
        if line in ("}", "},", "}]"):
            if not self._path:
                return self.close()
            self._path.pop()
            return []
        if line[0] == '"' and (member := _MEMBER.match(line)) and '", "' not in line:
            if self._members is None or len(self._members) + len(self._path) > _MAX_MEMBERS:
                return []
            if member[2] == "{":
                self._path.append(member[1])
            else:
                name = "/".join([*self._path[-2:], member[1]])
                self._members[name] = member[2].strip('"')[:200]
            return []
        return None

    def close(self) -> list[Event]:
        members, self._members = self._members, None
        event = from_record(members or {})
        placed = event.count is not None or event.epoch is not None
        return [event] if placed else []  # the rest are settings


class Table:
    """CSV, or columns between tabs or spaces, from the header that names a loss onwards."""

    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        self._columns: list[str] = []
        self._delimiter = ","

    def read(self, line: str, lowered: str) -> list[Event] | None:
        """None where the line is neither a header nor a row."""
        if "loss" in lowered and self._take_header(line):
            return []
        if not self._columns:
            return None
        cells = _cells(line, self._delimiter)
        if not len(self._columns) - 1 <= len(cells) <= len(self._columns) + 1:
            return None
        values = [self._value(name, cell) for name, cell in zip(self._columns, cells, strict=False)]
        numbers = sum(isinstance(value, float) for value in values)
        if numbers < (len(self._columns) if self._delimiter == " " else 1):
            return None
        record = dict(zip(self._columns, values, strict=False))
        return [from_record(record)]

    def _value(self, name: str, cell: str) -> float | str:
        role = meaning(name)[0]
        if role == "count" and re.fullmatch(r"\d{1,3}([,.\s']\d{3})+", cell):
            return float(re.sub(r"\D", "", cell))
        number = self._numerals.read(cell, is_loss=role == "loss")
        return cell if number is None else number

    def _take_header(self, line: str) -> bool:
        if "=" in line or _LOSS_WITH_VALUE.search(line):
            return False
        delimiter = max(",;\t|", key=line.count)
        if delimiter not in line and any(meaning(word)[0] == "count" for word in line.split()):
            delimiter = " "
        cells = _cells(line, delimiter)
        if not all(_COLUMN.fullmatch(cell) and to_number(cell) is None for cell in cells):
            return False
        if ":" in line and (delimiter == " " or len(cells) < 2):
            return False
        named = [cell for cell in cells if meaning(cell)[0] == "loss" and cell.count(" ") < 4]
        if not named or (len(cells) == 1 and (self._columns or " " in cells[0])):
            return False
        self._columns, self._delimiter = cells, delimiter
        return True


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error:
        return []
