"""Which run a row or a line belongs to, by a column or a tag that names it."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.records import MISSING

# A finished log's first events are held back, to see what tells its runs apart.
LOOKAHEAD = 1000
_RUN = re.compile(
    r"(?i)(?:.*\.)?(?:(?:run|experiment|fold)(?:[ _/-]?(?:id|uuid|name))?"
    r"|(?:trial|exp|job)[ _/-]?(?:id|name))"
)
_STAGE = re.compile(r"(?i)stage|phase|seed|model|trial|name|version|config|task")
_IN_TEXT = re.compile(
    r"(?i)\b((?:run|experiment|trial|job)(?:_id|_name)?|fold|seed|model|stage|phase)"
    r"(?: ?[=:] ?| (?=\d))([\w.-]+)"
)
# "[baseline]", Ray's "(train pid=7)", or a first word, as in "baseline | step 3".
_TAG = re.compile(r"(?<=\[)[^\[\]]{1,60}(?=\])|(?<=\()\w+ pid=\d+|^[\w.-]{1,60}(?= ?[|:] )")
_NO_TAG = re.compile(r"(?i)rank|epoch|step|iter|batch|default\d|^(?:info|debug|warn\w*)$|^[^a-z]+$")

Labels = Mapping[str, Any]
Row = tuple[Labels, Event]


class RunLabels:
    """Sets each event's `run`.

    A column such as `run_id` names a run. So does any other that explains why steps come twice.
    """

    def __init__(self, lookahead: int) -> None:
        self._lookahead = lookahead
        self._held: list[Event] = []
        self._columns: Sequence[str] | None = None
        self._run = ""

    def feed(self, events: list[Event]) -> list[Event]:
        if self._columns is not None:
            return self._named(events)
        if not self._held and all(event.loss is None and not event.record for event in events):
            return events
        self._held += events
        return self.close() if len(self._held) >= self._lookahead else []

    def close(self) -> list[Event]:
        held = self._held
        self._held = []
        if self._columns is None:
            self._columns = _run_columns(held)
        return self._named(held)

    def _named(self, events: list[Event]) -> list[Event]:
        if not self._columns:
            return events
        for event in events:
            labels = _labels(event, self._columns)
            parts = [_part(name, labels[name]) for name in self._columns if name in labels]
            # A row without a name goes with the one before, as under a spreadsheet's merged cell.
            self._run = ", ".join(parts) or self._run
            event.run = event.run or self._run
        return events


def is_of_another_stage(event: Event, earlier: Event) -> bool:
    """Whether the two differ in a label such as `stage` or `seed`."""
    now = _labels(event)
    before = _labels(earlier)
    return any(now[name] != before[name] for name in now.keys() & before if _STAGE.fullmatch(name))


def _labels(event: Event, columns: Sequence[str] = ()) -> Labels:
    """Return what may name the event's run. A record is read only in `columns`, if given."""
    if event.record is not None:
        cells = {name: event.record.get(name) for name in columns} or event.record
        return {name: cell for name, cell in cells.items() if _may_label(name, cell)}
    opening = event.text.partition("loss")[0]
    tags = [tag for tag in _TAG.findall(opening) if not _NO_TAG.search(tag)]
    return dict(_IN_TEXT.findall(event.text)) | {f"[{at}]": tag for at, tag in enumerate(tags)}


def _may_label(name: str, cell: Any) -> bool:
    is_plain = isinstance(cell, str | int | float) and cell not in MISSING
    return is_plain and meaning(name)[0] in ("", "lr")


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and re.search(r"[^\W\deE_]", cell) is not None


def _is_measured(cell: Any) -> bool:
    """Whether the cell is a measurement. In "run: 0.53s", it is a time."""
    return re.fullmatch(r"\d+\.\d+m?s?", str(cell)) is not None


def _part(name: str, cell: Any) -> str:
    is_clear = _is_word(cell) or name.lower().startswith(("run", "["))
    return (str(cell) if is_clear else f"{name} {cell}")[:100]


def _run_columns(events: list[Event]) -> list[str]:
    rows = [(_labels(event), event) for event in events]
    names = list(dict.fromkeys(name for labels, _ in rows for name in labels))
    rows = [row for row in rows if row[1].loss is not None]
    first = rows[0][0] if rows else {}
    named = [name for name in names if _RUN.fullmatch(name) and not _is_measured(first.get(name))]
    if not _repeats(rows, []):
        # A `run` that is new every few rows, while the steps go on, is something else.
        is_placed = any(event.count is not None for _, event in rows)
        most = max(1, len(rows) // 10) if is_placed else len(rows)
        named = [name for name in named if len(_groups(rows, [name])) <= most]
        return named or [name for name in names if _takes_turns(rows, name)]
    columns = list(named)
    at_first = _repeats(rows, named)
    repeats = at_first
    for name in _candidates(rows, names):
        if not repeats:
            break
        fewer = _repeats(rows, [*columns, name])
        if fewer < repeats and _are_runs(rows, [*columns, name]):
            columns.append(name)
            repeats = fewer
    return columns if repeats <= at_first / 10 else named


def _takes_turns(rows: list[Row], name: str) -> bool:
    """Whether a label such as `model` goes back and forth among a few values."""
    if not _STAGE.fullmatch(name):
        return False
    values = [labels.get(name) for labels, _ in rows]
    changes = sum(earlier != later for earlier, later in pairwise(values))
    return 10 * len(set(values)) <= changes


def _candidates(rows: list[Row], names: list[str]) -> list[str]:
    """Return the labels that may name runs, words first. With no step, a number may be the step."""
    words = [
        name
        for name in names
        if _STAGE.fullmatch(name) or any(_is_word(labels.get(name)) for labels, _ in rows[:50])
    ]
    has_steps = any(event.count is not None for _, event in rows)
    return words + [name for name in names if name not in words and (has_steps or meaning(name)[0])]


def _groups(rows: list[Row], columns: list[str]) -> list[list[Event]]:
    groups: dict[tuple[Any, ...], list[Event]] = {}
    for labels, event in rows:
        groups.setdefault((event.run, *map(labels.get, columns)), []).append(event)
    return list(groups.values())


def _repeats(rows: list[Row], columns: list[str]) -> int:
    """Count the losses that have the step of another in their group, and not its value."""
    count = 0
    for group in _groups(rows, columns):
        placed = [event for event in group if event.has_position]
        readings = {(event.position, event.loss_name, repr(event.loss)) for event in placed}
        count += len(readings) - len({reading[:2] for reading in readings})
    return count


def _are_runs(rows: list[Row], columns: list[str]) -> bool:
    """Whether the groups begin together, as runs do. A clock's or a schedule's follow in turn."""
    groups = _groups(rows, columns)
    positions = sorted({event.position for _, event in rows})
    early = positions[len(positions) // 10]
    late = sum(min(event.position for event in group) > early for group in groups)
    return 2 * len(groups) <= len(rows) and late <= (len(groups) + 1) // 3
