"""Read a template, and find the values in it that hold placeholders."""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.tokens import FlowMappingEndToken, FlowMappingStartToken, ScalarToken

from stabsearch.config.keys import line_at
from stabsearch.config.reading import read_settings
from stabsearch.config.values import shown
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.template import PLACEHOLDER, Template, as_text, placeholders_in

# Where a value starts and ends in the text, and what it says.
Span = tuple[int, int, str]

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOML_STRING = rf'''"""(?:[^"\\]|\\.|""?(?!"))*+"{{3,5}}|\'\'\'.*?'{{3,5}}|{_STRING}|'[^'\n]*+\''''
# What no syntax takes for more than a word.
_WORD = re.compile(r"[\w./+-]+")
_BRACES = FlowMappingStartToken, FlowMappingEndToken
# They stand in for the braces, which YAML would take for a mapping.
_OPEN, _CLOSE = "\ue000", "\ue001"


def read_template(name: str, path: Path, values: Mapping[str, Sequence[Any]]) -> Template:
    """Read a template. `values` has each placeholder, with the user's own values for it."""
    try:
        return _template(name, path, read_settings(path), values)
    except OSError as error:
        problem = f"{error.strerror}. Give its path from the config's folder"
    except (ValueError, YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace(_OPEN, "{").replace(_CLOSE, "}").split())
    raise StabsearchError(
        f"templates.{name}: {path} cannot be used: {problem.rstrip('.')}.".replace("?.", "?")
    )


def _template(name: str, path: Path, text: str, values: Mapping[str, Sequence[Any]]) -> Template:
    suffix = next((each for each in map(str.lower, path.suffixes[::-1]) if each in _SYNTAXES), "")
    find, parse = _SYNTAXES.get(suffix, (_plain_spans, str))
    parts = []
    position = 0
    for start, end, value in find(text, values.keys()):
        parts += [text[position:start], value]
        position = end
    template = Template(
        name=name,
        filename=path.name[: path.name.lower().rindex(suffix) + len(suffix)],
        syntax="data" if suffix else "python" if path.suffix in (".py", ".gin") else "text",
        parts=(*parts, text[position:]),
        placeholders=tuple(sorted(placeholders_in(parts[1::2]) & values.keys())),
    )
    for key, value in ((own, each) for own in template.placeholders for each in values[own]):
        if not suffix and not _WORD.fullmatch(as_text(value)):
            raise ValueError(
                f"{key} has the value {shown(value)}, which only YAML, JSON or TOML can be sure "
                "to keep as text. Use one of those, or pass it in the command"
            )
        if suffix == ".toml" and value is None and f"{{{key}}}" in parts[1::2]:
            raise ValueError(f"{key} may be null, which TOML cannot hold. Give it another value")
    parse(template.filled(dict.fromkeys(values, "text")))
    return template


def _unknown(text: str, at: int, name: str, known: Collection[str]) -> ValueError:
    return ValueError(
        f"on line {line_at(text, at)}, {{{name}}} is not a placeholder. Give it values under "
        f"space.params, or correct it. {suggest(name, known)}"
    )


def _plain_spans(text: str, known: Collection[str]) -> Iterator[Span]:
    return ((*match.span(), match[0]) for match in PLACEHOLDER.finditer(text) if match[1] in known)


def _yaml_spans(text: str, known: Collection[str]) -> Iterator[Span]:
    def hide(match: re.Match[str]) -> str:
        return f"{_OPEN}{match[1]}{_CLOSE}" if match[1] in known else match[0]

    tokens = list(YAML(typ="safe", pure=True).scan(PLACEHOLDER.sub(hide, text)))
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if not isinstance(token, ScalarToken):
            continue
        start = token.start_mark.index
        value = token.value
        if _OPEN in value:
            # A block of lines takes in the breaks after it.
            end = start + len(text[start : token.end_mark.index].rstrip())
            yield start, end, value.replace(_OPEN, "{").replace(_CLOSE, "}")
        elif (type(before), type(after)) == _BRACES and PLACEHOLDER.match(text, start - 1):
            raise _unknown(text, start, value, known)


def _spans_among(strings: str, read: Callable[[str], Any]) -> Callable[..., Iterator[Span]]:
    lexer = re.compile(rf"(?P<string>{strings})|#[^\n]*|\{{(?P<bare>\w+)\}}", re.DOTALL)

    def spans(text: str, known: Collection[str]) -> Iterator[Span]:
        for match in lexer.finditer(text):
            if match["bare"] and match["bare"] not in known:
                raise _unknown(text, match.start(), match["bare"], known)
            if match.lastgroup and placeholders_in([match[0]]) & {*known}:
                yield *match.span(), read(match[0]) if match["string"] else match[0]

    return spans


def _parse_yaml(text: str) -> None:
    list(YAML(typ="safe", pure=True).parse(text))


_SYNTAXES: dict[str, tuple[Callable[..., Iterator[Span]], Callable[[str], Any]]] = {
    ".yaml": (_yaml_spans, _parse_yaml),
    ".yml": (_yaml_spans, _parse_yaml),
    ".json": (_spans_among(_STRING, json.loads), json.loads),
    ".toml": (
        _spans_among(_TOML_STRING, lambda text: tomllib.loads(f"x = {text}")["x"]),
        tomllib.loads,
    ),
}
