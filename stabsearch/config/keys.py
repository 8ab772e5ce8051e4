"""The paths of a config's keys: how they are spelled, and where they were written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stabsearch.core.errors import SettingsError

KeyPath = tuple[str | int, ...]


class Entry(NamedTuple):
    """A key or a list's item, with the offsets in the text of itself and of its value."""

    path: KeyPath
    at: int
    value_at: int


class TextError(ValueError):
    """A problem at an offset in the text."""

    def __init__(self, message: str, at: int) -> None:
        super().__init__(message)
        self.at = at


def line_at(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def is_param(path: KeyPath) -> bool:
    """Whether the path is within a param's values. A range's keys, such as `low`, are not."""
    in_range = len(path) > 3 and isinstance(path[3], str)
    return len(path) > 2 and path[1] == "params" and not in_range


def child(path: KeyPath, key: Any) -> KeyPath:
    """Return the path of a key, in lower case unless it names a param or a template."""
    if not isinstance(key, str) or is_param((*path, key)) or path == ("templates",):
        return (*path, key)
    return (*path, key.strip().lower().replace("-", "_"))


def dotted(path: KeyPath) -> str:
    return ".".join(part for part in path if isinstance(part, str))


def folded(given: Any, path: KeyPath = ()) -> Any:
    if not isinstance(given, Mapping):
        return given
    spellings: dict[Any, Any] = {}
    for key in given:
        first = spellings.setdefault(child(path, key)[-1], key)
        if first is not key:
            raise ValueError(f"'{first}' and '{key}' are the same key; keep one")
    return {name: folded(given[key], (*path, name)) for name, key in spellings.items()}


def merged(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return overrides
    return {**base, **{key: merged(base.get(key), value) for key, value in overrides.items()}}


def refuse_repeats(entries: Iterable[Entry], text: str) -> None:
    seen: dict[KeyPath, int] = {}
    for path, at, _ in sorted(entries, key=lambda entry: entry.at):
        first = seen.setdefault(path, at)
        if first != at:
            where = f"first on line {line_at(text, first)}"
            raise TextError(f"'{dotted(path)}' is given twice, {where}; keep one", at)


@dataclass(frozen=True)
class Origin:
    """Where a config came from, for messages. It plays no part in comparing configs."""

    name: str = field(default="", compare=False)
    text: str = field(default="", compare=False, repr=False)
    offsets: Mapping[KeyPath, int] = field(default_factory=dict, compare=False, repr=False)
    overrides: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def locate(self, path: KeyPath, message: str) -> str:
        if not self.name or self._overridden(path):
            return message
        for end in range(len(path), 0, -1):
            if (at := self.offsets.get(path[:end])) is not None:
                return f"{self.name}, line {line_at(self.text, at)}: {message}"
        return f"{self.name}: {message}"

    def error(self, path: KeyPath, message: str) -> SettingsError:
        return SettingsError(self.locate(path, message), {dotted(path): message})

    def _overridden(self, path: KeyPath) -> bool:
        given: Any = self.overrides
        for part in path:
            if not isinstance(given, Mapping):
                break
            if part not in given:
                return False
            given = given[part]
        return bool(path)
