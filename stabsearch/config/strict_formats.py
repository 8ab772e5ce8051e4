"""JSON and TOML, with the places of their keys."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

from stabsearch.config.keys import Entry, KeyPath, TextError, child, refuse_repeats
from stabsearch.config.separators import explain_syntax_error
from stabsearch.config.sizes import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, check_size

# An unclosed string runs to the end of its line or file, so that no text is scanned twice.
_PROSE = r'''#.*|"""(?s:\\.|.)*?(?:"{3,5}|\Z)|\'\'\'(?s:.)*?(?:'{3,5}|\Z)'''
_STRING = r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?"""
_TOKEN = re.compile(
    rf"{_PROSE}|^[ \t]*+\[(?P<table>[A-Za-z][\w.-]*+)\]"
    rf"|(?P<key>{_STRING}|[\w-]++)(?P<sign>\s*+=\s*+|(?<=\")\s*+:\s*+)?",
    re.MULTILINE,
)
_MARKED = re.compile(r"(.*)--at-(\d+)-(\d+)", re.DOTALL)


def read_json(text: str) -> tuple[Any, list[Entry]]:
    try:
        return _read(text, json.loads)
    except json.JSONDecodeError as error:
        hint = "JSON takes double quotes, and neither comments nor a comma after the last item"
        message = explain_syntax_error(text, error.pos) or f"{error.msg}. {hint}"
        raise TextError(message, error.pos) from None


def read_toml(text: str) -> tuple[Any, list[Entry]]:
    try:
        return _read(text, tomllib.loads)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        at = len(text.rstrip())
        shown = ""
        if numbers := re.findall(r"\d+", place):
            *before, line = text.split("\n")[: int(numbers[0])]
            at = sum(len(each) + 1 for each in before) + int(numbers[1]) - 1
            shown = f" in `{line.strip()[:80]}`"
        message = problem + shown
        if problem == "Invalid value":
            message += ". TOML takes text in quotes, and true and false in lower case"
        raise TextError(explain_syntax_error(text, at) or message, at) from None


def _read(text: str, parse: Callable[[str], Any]) -> tuple[Any, list[Entry]]:
    # tomllib takes seconds over a long list, and hours over a key of very many parts.
    bare = re.sub(rf"{_PROSE}|{_STRING}", "x", text)
    if bare.count(",") + bare.count("=") > MAX_VALUES:
        raise ValueError(TOO_MANY)
    if re.search(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}", bare):
        raise ValueError(TOO_DEEP)
    try:
        entries = _entries(text, parse)
        refuse_repeats(entries, text)
        return parse(text), entries
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _entries(text: str, parse: Callable[[str], Any]) -> list[Entry]:
    """Find the places of the keys, by parsing a copy whose keys end in their offsets."""
    try:
        marked = parse(_TOKEN.sub(_mark, text))
    except ValueError:
        return []  # parsing the text itself gives the right message
    check_size(marked)
    return list(_walk(marked, ()))


def _mark(token: re.Match[str]) -> str:
    if not (token["table"] or token["sign"]):
        return token[0]
    group = "table" if token["table"] else "key"
    end = token.end(group) - token.start() - token[group].endswith(("'", '"'))
    return f"{token[0][:end]}--at-{token.start(group)}-{token.end()}{token[0][end:]}"


def _walk(value: Any, path: KeyPath) -> Iterator[Entry]:
    for key, item in value.items() if isinstance(value, dict) else ():
        found = _MARKED.fullmatch(key)
        inner = child(path, found[1] if found else key)
        if found:
            yield Entry(inner, int(found[2]), int(found[3]))
        yield from _walk(item, inner)
