"""Read a config file, and the `key=value` overrides of it."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from stabsearch.core.errors import StabsearchError

MAX_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: `1e-4` is a number, and a repeated key is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)


def read_config(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StabsearchError(
            f"Cannot read {path}: {error.strerror}. Give a config file or `file.py:function`; "
            "`stabsearch init` writes a starter."
        ) from None
    if len(raw) > MAX_BYTES:
        raise StabsearchError(f"{path} is over {MAX_BYTES:,} bytes, so it is not a config.")
    try:
        text = _decode(raw)
        if path.suffix.lower() == ".toml":
            return tomllib.loads(text)
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_unique_keys)
        return yaml.load(text, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise StabsearchError(f"{path}{line}: {error.problem}{hint}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise StabsearchError(f"{path} cannot be read as a config: {error}") from None


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")  # what Windows editors call ANSI
    # A config pasted from a page or a chat has no-break spaces after its keys and in its indents.
    text = re.sub(r"(?m)(?:^|(?<=[:=,]))[ \xa0]+", lambda run: " " * len(run[0]), text)
    return re.sub(r"\r\n?", "\n", text)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"'{max(keys, key=keys.count)}' is given twice; keep one")
    return dict(pairs)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`budget.steps=2000` becomes `{"budget": {"steps": 2000}}`."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise StabsearchError(f"--set {assignment}: write key=value, as in budget.steps=2000.")
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError:
            raise StabsearchError(f"--set {key}: {text!r} is not a valid YAML value.") from None
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        overrides = merged(overrides, value)
    return overrides


def merged(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return overrides
    return {**base, **{key: merged(base.get(key), value) for key, value in overrides.items()}}
