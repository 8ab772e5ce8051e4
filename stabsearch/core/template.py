"""A script's file of settings, with placeholders."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

# Not OmegaConf's ${name}, nor Jinja's {{name}}.
PLACEHOLDER = re.compile(r"(?<![${])\{(\w+)\}")
# JSON lets these stand in a string. YAML or TOML does not.
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    filename: str
    # "data" is YAML, JSON or TOML. In the others, values are put in as text.
    syntax: Literal["data", "python", "text"]
    # In turn: text to copy, and a value that holds placeholders.
    parts: tuple[str, ...]
    # The others, such as a prompt's {instruction}, are the script's own.
    placeholders: tuple[str, ...]

    def filled(self, values: Mapping[str, Any]) -> str:
        own = {name: values[name] for name in self.placeholders}
        return "".join(
            self._value(part, own) if position % 2 else part
            for position, part in enumerate(self.parts)
        )

    def _value(self, part: str, values: Mapping[str, Any]) -> str:
        whole = PLACEHOLDER.fullmatch(part)
        if whole and isinstance(value := values[whole[1]], bool | int | float | None):
            return repr(value) if self.syntax == "python" else _literal(value)
        text = PLACEHOLDER.sub(lambda match: as_text(values.get(match[1], match[0])), part)
        return _literal(text) if self.syntax == "data" else text


def as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else str(value)


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in PLACEHOLDER.findall(text)}


def _literal(value: Any) -> str:
    """What YAML, JSON and TOML all read as this value. YAML 1.1 takes 1e-05 for text."""
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", text)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
