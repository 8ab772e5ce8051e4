"""Read a table of finished runs, as trackers export it and spreadsheets save it."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unicodedata import normalize

from stabsearch.core.decoding import decode
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.finished_run import COORDINATES, FinishedRun

COLUMNS = ("lr", "loss", *COORDINATES, "status")
MAX_BYTES = 20_000_000
MAX_TITLE_ROWS = 50
MAX_SUBTOTALS = 100
_ALIASES = {
    "learningrate": "lr",
    **dict.fromkeys(["state", "runstate", "runstatus", "jobstate", "jobstatus"], "status"),
    **dict.fromkeys(["trialstate", "trialstatus", "outcome"], "status"),
}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MISSING = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "#num!", "#div/0!"}
_FAILED = {"failed", "∞"}
_FINISHED = re.compile(
    r"(?:finished|completed?|done|ok|okay|success|successful|succeeded|stable|converged|healthy"
    r"|good|passed|degraded)(?: successfully| normally| ok)?"
)
_DIVERGED = re.compile(
    r"(?<![a-z])(?:diverg|explod|collaps|unstable|blew up|blow ?up|(?:non|not)[ _-]?finite"
    r"|nans?(?![a-z])|inf(?![a-z]))"
)
# What people write in place of the loss of a run that did not get to its end.
_UNFINISHED = {"crashed", "running", "killed", "pending", "queued", "cancelled", "oom", "timeout"}
_COMMENT = re.compile(r"#(?!\d).*|```\w*")
_TOTAL = re.compile(r"(?i)(?:grand |sub-?)?(?:totals?|sum|mean|average):?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_POINTED = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")


@dataclass(frozen=True)
class _Row:
    line: int
    # The first cell, which may call the row a total.
    label: str
    # The cells under lr and the coordinates.
    settings: dict[str, str]
    loss: str
    status: str


def read_runs(path: Path, renamed: Mapping[str, str]) -> tuple[list[FinishedRun], list[str]]:
    """Return a table's runs, and warnings. `renamed` gives its own name for any of `COLUMNS`."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise StabsearchError(f"{path} is over {MAX_BYTES:,} bytes. Export one row for each run.")
    text = decode(raw).text
    if "\0" in text[:8]:
        raise StabsearchError(f"{path} is not a table of text. Save it as CSV, in UTF-8.")
    try:
        return _read(text, renamed)
    except (ValueError, csv.Error) as error:
        raise StabsearchError(f"{path}: {error}.") from None


def _read(text: str, renamed: Mapping[str, str]) -> tuple[list[FinishedRun], list[str]]:
    rows = _without_totals(_rows(text, renamed))
    # Ray Tune says this of a run that has finished, and others of one that was killed.
    is_ray = not any(_FINISHED.fullmatch(row.status) for row in rows)
    runs = []
    lacking = []
    unfinished = []
    for row in rows:
        if not (_has_ended(row.status) or (is_ray and row.status == "terminated")):
            unfinished.append(row)
        elif any(cell.lower() in _MISSING for cell in row.settings.values()):
            lacking.append(row)
        else:
            runs.append(_run(row))
    if unfinished and all(run.loss == math.inf for run in runs):
        raise ValueError(
            f"no run has finished well, by its status ({_tally(unfinished)}). Write `finished` or "
            "`diverged` there, or rename the column if it means something else"
        )
    if not runs:
        raise ValueError("it has no runs. Give a row for each, under the header")
    return runs, _left_out(lacking, unfinished)


def _rows(text: str, renamed: Mapping[str, str]) -> list[_Row]:
    delimiter, header = _find_header(text, renamed)
    columns = _columns(header, renamed)
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for line in itertools.dropwhile(lambda line: line != header, lines):
        if line == header or not "".join(line).strip() or _COMMENT.fullmatch(line[0].strip()):
            continue
        if "".join(line[len(header) :]).strip():
            raise ValueError(
                f"line {lines.line_num} has more fields than the header. Write numbers without "
                "commas, or quote them"
            )
        cells = {name: "".join(line[at : at + 1]).strip() for name, at in columns.items()}
        loss = cells.pop("loss")
        status = normalize("NFKC", cells.pop("status", "")).lower().rstrip(".!")
        if loss.lower() in _UNFINISHED and not _DIVERGED.search(status):
            status = loss.lower()
        rows.append(_Row(lines.line_num, line[0].strip(), cells, loss, status))
    return rows


def _has_ended(status: str) -> bool:
    """Whether the run shows what its settings do. Where the status is empty, its loss tells."""
    return bool(status in _MISSING or _FINISHED.fullmatch(status) or _DIVERGED.search(status))


def _run(row: _Row) -> FinishedRun:
    try:
        place = {name: read_number(name, cell) for name, cell in row.settings.items()}
        loss = math.inf if _DIVERGED.search(row.status) else _loss(row.loss)
    except ValueError as error:
        raise ValueError(f"line {row.line}: {error}") from None
    return FinishedRun(lr=place.pop("lr"), loss=loss, place=place)


def _without_totals(rows: list[_Row]) -> list[_Row]:
    """Leave out the totals. A run may be named `mean` too, so their numbers must bear it out."""
    labelled = [row for row in rows if _TOTAL.fullmatch(row.label)]
    if not labelled:
        return rows
    runs = {}
    for row in rows:
        with suppress(ValueError):
            runs[row.line] = _run(row)
    rates = Counter(run.lr for run in runs.values())
    places = Counter(tuple(run.place.values()) for run in runs.values())
    totals = {row.line for row in labelled if row.line not in runs}
    unnamed = [
        runs[row.line] for row in rows if row.line in runs and not _TOTAL.fullmatch(row.label)
    ]
    # Those of the whole table, and of each group that may have a subtotal.
    groups = [unnamed, *(list(own) for _, own in itertools.groupby(unnamed, lambda run: run.place))]
    sums = [_sums(group) for group in groups[:MAX_SUBTOTALS] if len(group) > 1]
    for row in labelled:
        if run := runs.get(row.line):
            is_off_grid = rates[run.lr] == places[tuple(run.place.values())] == 1
            if is_off_grid or any(_is_close(run, *pair) for pairs in sums for pair in pairs):
                totals.add(row.line)
    return [row for row in rows if row.line not in totals]


def _sums(runs: Sequence[FinishedRun]) -> list[tuple[float, float]]:
    """Return the rate and the loss of their sum, and of their mean."""
    rates = [run.lr for run in runs]
    losses = [run.loss for run in runs if run.loss < math.inf] or [math.inf]
    return [(sum(rates), sum(losses)), (fmean(rates), fmean(losses))]


def _is_close(run: FinishedRun, lr: float, loss: float) -> bool:
    has_that_loss = run.loss == math.inf or math.isclose(run.loss, loss, rel_tol=0.005)
    return has_that_loss and math.isclose(run.lr, lr, rel_tol=0.02)


def _tally(rows: Sequence[_Row]) -> str:
    counts = Counter(row.status[:40] for row in rows).most_common()
    parts = [f"{count:,} {status}" for status, count in counts[:8]]
    if others := sum(count for _, count in counts[8:]):
        parts.append(f"{others:,} others")
    return ", ".join(parts)


def _left_out(lacking: Sequence[_Row], unfinished: Sequence[_Row]) -> list[str]:
    notes = []
    if lacking:
        lines = ", ".join(str(row.line) for row in lacking[:5])
        more = f" and {len(lacking) - 5:,} more" if len(lacking) > 5 else ""
        notes.append(f"Rows that lack a setting were left out: line {lines}{more}.")
    if unfinished:
        note = f"Runs that did not finish were left out: {_tally(unfinished)}."
        if count := sum(bool(_DIVERGED.search(row.loss.lower())) for row in unfinished):
            note += f" {count:,} of them have a loss that is not finite."
        notes.append(f"{note} If any ended because it diverged, give it the status `diverged`.")
    return notes


def _find_header(text: str, renamed: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return the separator and the first row that names the most columns, or else the widest."""
    if not text.strip():
        raise ValueError("it is empty. Give a table with the columns lr and loss")
    wanted = {_key(renamed.get(name, name)) for name in COLUMNS}
    lines = list(itertools.islice(io.StringIO(text, newline=None), MAX_TITLE_ROWS))
    splits = [
        (delimiter, row)
        for delimiter in ",;\t|"
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    return max(splits, key=lambda s: (len(wanted & set(map(_key, s[1]))), len(s[1])))


def _columns(header: list[str], renamed: Mapping[str, str]) -> dict[str, int]:
    found = {}
    for name in COLUMNS:
        own = renamed.get(name, name)
        places = [at for at, cell in enumerate(header) if cell.strip() == own]
        places = places or [at for at, cell in enumerate(header) if _key(cell) == _key(own)]
        if len(places) > 1:
            raise ValueError(f"several columns could be {name}. Rename all but one")
        if places:
            found[name] = places[0]
        elif name in ("lr", "loss", *renamed):
            hint = suggest(own, [cell.strip()[:40] for cell in header[:40]])
            raise ValueError(
                f"there is no column '{own}'. {hint} Name it with --column {name}=NAME"
            )
    return found


def _key(name: str) -> str:
    key = re.sub(r"[\s_-]+", "", name).lower()
    return _ALIASES.get(key, key)


def read_number(name: str, text: str) -> float:
    """Read a learning rate, or a count such as 100,000 or 130M."""
    digits = re.sub(r"[\s'_]", "", text).lower()
    factor = 1.0
    if name != "lr" and digits[-1:] in _SUFFIXES:
        factor = _SUFFIXES[digits[-1]]
        digits = digits[:-1]
    elif name != "lr" and _POINTED.fullmatch(digits):
        plain = digits.replace(".", "")
        raise ValueError(f"{name} '{text}' is ambiguous. Write {plain}, or {digits}0 for a decimal")
    elif name != "lr" and _GROUPED.fullmatch(digits):
        digits = digits.replace(",", "")
    number = _to_float(name, digits, text) * factor
    if not 0 < number < math.inf:
        raise ValueError(
            f"{name} '{text[:40]}' must be above 0. Correct it, or name another --column"
        )
    return float(max(1, round(number))) if name in ("steps", "batch_size") else number


def _loss(text: str) -> float:
    if text.lower() in _MISSING | _FAILED or _DIVERGED.search(text.lower()):
        return math.inf
    digits = text.replace(",", "") if "." in text and _GROUPED.fullmatch(text) else text
    loss = _to_float("loss", digits, text)
    return loss if math.isfinite(loss) else math.inf


def _to_float(name: str, digits: str, text: str) -> float:
    try:
        return float(digits.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"{name} '{text[:40]}' is not a number. Correct it") from None
