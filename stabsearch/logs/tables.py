"""Records with structure: JSON Lines, indented JSON such as trainer_state.json, and CSV."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.numerals import Numerals, to_number
from stabsearch.logs.records import ONE_SCALAR, Layout, layout_of, read_record

_JSON_START = re.compile(r'\{\s*"|\[\s*[\[{]')
_MEMBER = re.compile(r'"([^"]{1,200})"\s*:\s*(.*?),?$')
_COLUMN = re.compile(r"[^={}]{0,200}")
# A loss with its value, as against a name such as "mAP_0.5:0.95" or "Unnamed: 0".
_LOSS_WITH_VALUE = re.compile(r"(?i)loss\w*\s*:(?![a-z])|loss[\s:]+(?:[-\d]|nan|inf)")
_WITH_VALUE = re.compile(r"(?i)\s[-+]?(?:\d*\.\d+|nan|inf)$|(?:step|iter)\w*:? \d")
_LOSS_OF_A_RUN = re.compile(r' - [\w/. ]{0,60}loss[\w/]*"?\s*(?:[,;\t|]|$)')
_AXIS = re.compile(r"(?i)step|iter|update|batch|epoch|time|sample|token")
_GROUPED_COUNT = re.compile(r"\d{1,3}([,.\s'\u2019\ufffd]\d{3})+")
_MAX_MEMBERS = 2000
_LISTS_OF_RECORDS = ("log_history", "metrics", "history")


def read_json(line: str) -> list[Event]:
    """Return the events of a line that is a JSON document with a loss, and else none."""
    if not _JSON_START.match(line):
        return []
    try:
        records = _records(json.loads(line.rstrip(",")))
        events = [event for record in records for event in read_record(record)]
    except (ValueError, RecursionError):
        return []
    return [
        event
        for event in events
        if event.loss is not None
        or event.validation_loss is not None
        or event.blank
        or event.signal
        or event.metric
    ]


def _records(document: Any) -> Iterator[dict[str, Any]]:
    for name in _LISTS_OF_RECORDS:
        if isinstance(document, dict) and isinstance(document.get(name), list):
            document = document[name]
    for record in document if isinstance(document, list) else [document]:
        if isinstance(record, dict):
            yield dict(_flatten(record, ""))
        elif isinstance(record, list) and len(record) == 3 and (to_number(record[0]) or 0) > 1e9:
            yield dict(zip(ONE_SCALAR, record, strict=True))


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
        """Return the events that the line completes, or None if it is no part of such an object."""
        if line in ("{", "[{", "}, {"):
            events = self.close() if line == "}, {" else []
            self._members = {}
            self._path = []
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
        members = self._members
        self._members = None
        events = read_record(members or {})
        # The rest are settings.
        return [event for event in events if event.has_position]


def may_be_header(line: str) -> bool:
    lowered = line.lower()
    if _LOSS_OF_A_RUN.search(lowered):
        return True  # the run's name may hold anything
    has_values = "=" in line or "{" in line or _LOSS_WITH_VALUE.search(line)
    return ("loss" in lowered or "value" in lowered) and not has_values


class Table:
    """CSV, or columns between tabs or spaces, from the header that names a loss onwards."""

    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        self._columns: tuple[str, ...] = ()
        # The position and the role of each column that holds a number.
        self._numeric: list[tuple[int, str]] = []
        self._delimiter = ","
        self._is_wide = False

    def read(self, line: str, *, may_be_header: bool) -> list[Event] | None:
        """Return a row's events, or None where the line is neither a header nor a row."""
        if self._columns and (record := self._row(line)):
            return read_record(record)
        return [] if may_be_header and self._take_header(line) else None

    def _row(self, line: str) -> dict[str, Any] | None:
        cells: list[Any] = _cells(line, self._delimiter)
        fewest = 2 if self._is_wide else len(self._columns) - 1
        if not fewest <= len(cells) <= len(self._columns) + 1:
            return None
        numbers = 0
        for at, role in self._numeric:
            if at < len(cells) and (number := self._number(cells[at], role)) is not None:
                cells[at] = number
                numbers += 1
        if self._delimiter == " ":
            numbers += sum(isinstance(cell, str) and to_number(cell) is not None for cell in cells)
            if numbers < len(self._columns):
                return None
        elif not numbers and all(to_number(cell) is None for cell in cells):
            return None
        if self._is_wide:
            cells += [""] * len(self._columns)  # so that a short row has every run
        return dict(zip(self._columns, cells, strict=False))

    def _number(self, cell: str, role: str) -> float | None:
        if role == "count" and not cell.isdigit() and _GROUPED_COUNT.fullmatch(cell):
            return float(re.sub(r"\D", "", cell))
        return self._numerals.read(cell, is_loss=role == "loss")

    def _take_header(self, line: str) -> bool:
        delimiter = max(",;\t|", key=line.count)
        if delimiter not in line and any(meaning(word)[0] == "count" for word in line.split()):
            delimiter = " "
        cells = _cells(line, delimiter)
        if any(to_number(cell) is not None for cell in cells):
            return False
        if ":" in line and (delimiter == " " or len(cells) < 2):
            return False
        columns = _distinct(cells)
        layout = layout_of(columns)
        if not (layout.key or self._names_a_loss(columns, layout)):
            return False
        self._columns = columns
        self._delimiter = delimiter
        self._is_wide = len(layout.runs) > 1
        names = [layout.metrics.get(name, "") for name in columns]
        self._numeric = [
            (at, meaning(name)[0])
            for at, name in enumerate(names)
            if name or columns[at] == layout.value
        ]
        return True

    def _names_a_loss(self, columns: tuple[str, ...], layout: Layout) -> bool:
        names = layout.metrics.values()
        if not any(meaning(name)[0] == "loss" and name.count(" ") < 4 for name in names):
            return False
        if any(_WITH_VALUE.search(name) for name in names):
            return False
        if layout.runs:
            has_axis = any(" - " not in name and _AXIS.search(name) for name in columns)
            return has_axis or len(columns) == len(layout.metrics) > 1
        is_sentence = len(columns) == 1 and (self._columns or " " in columns[0])
        return not is_sentence and all(map(_COLUMN.fullmatch, columns))


def _distinct(names: list[str]) -> tuple[str, ...]:
    """Number the repeats of a name, as pandas does."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return tuple(distinct)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    if '"' not in line:  # quicker than a reader, and with no limit on a cell's length
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
