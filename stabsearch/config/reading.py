"""Read a config file, and the `key=value` overrides of it."""

import io
import re
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from stabsearch.config.keys import (
    Entry,
    KeyPath,
    Origin,
    TextError,
    child,
    folded,
    line_at,
    merged,
    refuse_repeats,
)
from stabsearch.config.separators import refuse_separators
from stabsearch.config.sizes import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LONG, check_size
from stabsearch.config.strict_formats import read_json, read_toml
from stabsearch.config.yaml_format import read_yaml
from stabsearch.core.decoding import ANY_BYTES, decode
from stabsearch.core.errors import StabsearchError

_READERS = {".json": read_json, ".toml": read_toml}


def read_config(path: Path, name: str) -> tuple[Any, Origin]:
    """Return a config's values, and where each is written. `name` is for messages."""
    try:
        text = read_settings(path)
        given, entries = _READERS.get(path.suffix.lower(), read_yaml)(text)
        given = _checked(given, entries, text)
    except OSError as error:
        raise StabsearchError(
            f"Cannot read {path}: {error.strerror}. Give a config file or `file.py:function`; "
            "`stabsearch init` writes a starter."
        ) from None
    except TextError as error:
        place = f"{name}, line {line_at(text, error.at)}"
        raise StabsearchError(f"{place}: {str(error).rstrip('. ')}.") from None
    except ValueError as error:
        raise StabsearchError(f"{name} cannot be read as a config: {error}.") from None
    # A TOML table that is only implied, as `a` is by `a.b = 1`, is placed at its first key.
    offsets = {each.path[:end]: each.at for each in entries[::-1] for end in range(len(each.path))}
    offsets |= {each.path: each.at for each in entries}
    return {} if given is None else given, Origin(name, text, offsets)


def read_settings(path: Path) -> str:
    """Return the text of a config or a template, ready for its parser."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES:,} bytes, so it is not a file of settings")
    text, encoding = decode(raw)
    if encoding == ANY_BYTES or "\0" in text[:2]:
        raise ValueError("its encoding is not known. Save it as UTF-8")
    text = io.StringIO(text, newline=None).read()
    # A config pasted from a page or a chat has no-break spaces after its keys and in its indents.
    return re.sub(r"(?m)(?:^|(?<=[:=,]))[ \xa0]+", lambda run: " " * len(run[0]), text)


def _checked(given: Any, entries: list[Entry], text: str, path: KeyPath = ()) -> Any:
    check_size(given)
    refuse_separators(entries, text)
    refuse_repeats(entries, text)
    return folded(given, path)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`budget.steps=2000` becomes `{"budget": {"steps": 2000}}`."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise StabsearchError(f"--set {assignment}: write key=value, as in budget.steps=2000.")
        try:
            overrides = merged(overrides, _override(key.strip(), text.strip()))
        except ValueError as error:
            message = str(error).rstrip(". ")
            prefix = "" if message.lower().startswith(key.lower()) else f"{key[:80]}: "
            raise StabsearchError(f"{prefix}{message}.") from None
    return overrides


def _override(key: str, text: str) -> Any:
    if key.count(".") >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if len(text) > MAX_BYTES:
        raise ValueError(TOO_LONG)
    path: KeyPath = reduce(child, key.split("."), ())
    value = _checked(*read_yaml(text, path), text, path)
    for part in reversed(path):
        value = {part: value}
    return value
