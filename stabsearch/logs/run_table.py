"""Read a table of finished runs, as trackers export it and spreadsheets save it."""

import csv
import io
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path

from stabsearch.core.decoding import decode
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.finished_run import COORDINATES, FinishedRun

COLUMNS = ("lr", "loss", *COORDINATES)
MAX_BYTES, MAX_TITLE_ROWS = 20_000_000, 50
_ALIASES = {"learningrate": "lr"}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MISSING = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "#num!", "#div/0!"}
_FAILED = {"diverged", "failed", "crashed", "∞"}
_NO_RUN = re.compile(r"(?i)#(?!\d).*|```\w*|(?:grand )?(?:totals?|sum|mean|average):?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_POINTED = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")


def read_runs(path: Path, renamed: Mapping[str, str]) -> tuple[list[FinishedRun], list[str]]:
    """With warnings. `renamed` gives the table's own name for any of `COLUMNS`."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise StabsearchError(f"{path} is over {MAX_BYTES:,} bytes. Export one row for each run.")
    text = decode(raw).text
    if "\0" in text:
        raise StabsearchError(f"{path} is not a table of text. Save it as CSV, in UTF-8.")
    try:
        return _read(text, renamed)
    except (ValueError, csv.Error) as error:
        raise StabsearchError(f"{path}: {error}.") from None


def _read(text: str, renamed: Mapping[str, str]) -> tuple[list[FinishedRun], list[str]]:
    delimiter, header = _find_header(text, renamed)
    columns = _columns(header, renamed)
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    runs, skipped = [], []
    for row in itertools.dropwhile(lambda row: row != header, rows):
        if row == header or not "".join(row).strip() or _NO_RUN.fullmatch(row[0].strip()):
            continue
        if "".join(row[len(header) :]).strip():
            raise ValueError(
                f"line {rows.line_num} has more fields than the header. Write numbers without "
                "commas, or quote them"
            )
        cells = {name: "".join(row[at : at + 1]).strip() for name, at in columns.items()}
        loss = cells.pop("loss")
        if any(cell.lower() in _MISSING for cell in cells.values()):
            skipped.append(str(rows.line_num))
            continue
        try:
            place = {name: read_number(name, cell) for name, cell in cells.items()}
            runs.append(FinishedRun(lr=place.pop("lr"), loss=_loss(loss), place=place))
        except ValueError as error:
            raise ValueError(f"line {rows.line_num}: {error}") from None
    if not runs:
        raise ValueError("it has no runs. Give a row for each, under the header")
    lines = ", ".join(skipped[:5]) + f" and {len(skipped) - 5:,} more" * (len(skipped) > 5)
    return runs, [f"Rows that lack a setting were left out: line {lines}."] * bool(skipped)


def _find_header(text: str, renamed: Mapping[str, str]) -> tuple[str, list[str]]:
    """The first row that names the most columns, by whichever separator; or else the widest."""
    wanted = {_key(renamed.get(name, name)) for name in COLUMNS}
    lines = list(itertools.islice(io.StringIO(text, newline=None), MAX_TITLE_ROWS))
    splits = [
        (delimiter, row)
        for delimiter in ",;\t|"
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    if not text.strip():
        raise ValueError("it is empty. Give a table with the columns lr and loss")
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
    """A learning rate, or a count such as 100,000 or 130M."""
    digits, factor = re.sub(r"[\s'_]", "", text).lower(), 1.0
    if name != "lr" and (suffix := digits[-1:]) in _SUFFIXES:
        digits, factor = digits[:-1], _SUFFIXES[suffix]
    elif name != "lr" and _POINTED.fullmatch(digits):
        plain = digits.replace(".", "")
        raise ValueError(f"{name} '{text}' is ambiguous. Write {plain}, or {digits}0 for a decimal")
    elif name != "lr" and _GROUPED.fullmatch(digits):
        digits = digits.replace(",", "")
    if not 0 < (number := _to_float(name, digits, text) * factor) < math.inf:
        raise ValueError(
            f"{name} '{text[:40]}' must be above 0. Correct it, or name another --column"
        )
    return float(max(1, round(number))) if name in ("steps", "batch_size") else number


def _loss(text: str) -> float:
    if text.lower() in _MISSING | _FAILED:
        return math.inf
    digits = text.replace(",", "") if "." in text and _GROUPED.fullmatch(text) else text
    return loss if math.isfinite(loss := _to_float("loss", digits, text)) else math.inf


def _to_float(name: str, digits: str, text: str) -> float:
    try:
        return float(digits.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"{name} '{text[:40]}' is not a number. Correct it") from None
