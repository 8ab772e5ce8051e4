"""YAML as people mean it, without YAML 1.1's octals, base 60, dates and yes or no."""

import re
from typing import Any

import yaml

from stabsearch.config.keys import Entry, KeyPath, TextError, child, dotted, is_param
from stabsearch.config.sizes import Allowance
from stabsearch.config.values import BOOLEANS, shown

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_PLAIN_TYPES = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-f]+",
    "float": rf"[-+]?(({_DIGITS}\.?[0-9]*+|\.[0-9]++)(e[-+]?[0-9]++)?|\.inf)|\.nan",
}
_CURLY_QUOTES = ("\u2018", "\u201c", "\u201e")
_KNOWN_TAGS = {_TAG + name for name in (*_PLAIN_TYPES, "str", "seq", "map")}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._allowance, self._depth = Allowance(), 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Stops at the limits, since parsing a megabyte to its end takes many seconds."""
        _spend(self._allowance, self._depth, None, self.index)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_whole(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 16 if "x" in node.value.lower() else 10)


_Loader.add_constructor(_TAG + "int", _Loader.construct_whole)
for _name, _pattern in _PLAIN_TYPES.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z", re.I), None)


def read_yaml(text: str, path: KeyPath = ()) -> tuple[Any, list[Entry]]:
    """`path` says where in a config the text belongs."""
    try:
        loader = _Loader(text)
        root = _root_of(loader)
        if root is None:
            return None, []
        builder = _Builder(loader)
        entries = [Entry(path, 0, root.start_mark.index)] if path else []
        return builder.build(root, path, entries, len(path)), entries
    except yaml.reader.ReaderError as error:
        message = f"it holds the control character {error.character:#04x}. Remove it"
        raise TextError(message, error.position) from None
    except yaml.MarkedYAMLError as error:
        message = ", ".join(filter(None, [error.context, error.problem]))
        hint = ". Indent with spaces, not tabs" if "'\\t'" in message else ""
        raise TextError(message + hint, getattr(error.problem_mark, "index", 0)) from None


def _root_of(loader: _Loader) -> yaml.Node | None:
    try:
        return loader.get_single_node()
    except TextError:
        raise
    except (OverflowError, ValueError):  # an escape beyond Unicode
        message = "a backslash in double quotes starts an escape. Use single quotes"
        raise TextError(message, loader.index) from None


class _Builder:
    """Turns nodes into values. PyYAML's own would not know a value's path, or count aliases."""

    def __init__(self, loader: _Loader) -> None:
        self._loader, self._allowance = loader, Allowance()

    def build(self, node: yaml.Node, path: KeyPath, entries: list[Entry], depth: int) -> Any:
        _spend(self._allowance, depth, node.value, node.start_mark.index)
        if node.tag not in _KNOWN_TAGS:
            tag = shown(node.tag.replace(_TAG, "!!"))
            raise TextError(f"the tag {tag} is not supported. Remove it", node.start_mark.index)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, entries, depth)
        items = []
        for index, item in enumerate(node.value):
            at = item.start_mark.index
            # The items in [ ] are searched for separators as a whole.
            entries.append(Entry((*path, index), at, item.end_mark.index if _flows(node) else at))
            items.append(self.build(item, (*path, index), entries, depth + 1))
        return items

    def _mapping(
        self, node: yaml.MappingNode, path: KeyPath, entries: list[Entry], depth: int
    ) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        merged_entries: list[Entry] = []
        for key, value in node.value:
            at = key.start_mark.index
            if not isinstance(key, yaml.ScalarNode):
                raise TextError("a key must be a name. Put text with braces in quotes", at)
            _spend(self._allowance, depth, key.value, at)
            if key.value != "<<":
                inner = child(path, key.value)
                entries.append(Entry(inner, at, value.start_mark.index))
                own[key.value] = self.build(value, inner, entries, depth + 1)
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise TextError("`<<` takes keys, as in `<<: *defaults`", at)
                found: list[Entry] = []
                keys = self.build(source, path, found, depth + 1)
                merged_entries += [each for each in found if each.path[len(path)] not in inherited]
                inherited = keys | inherited
        # A key may override one that is merged in, so the two are not a repeat.
        overridden = {child(path, key)[-1] for key in own}
        entries += [each for each in merged_entries if each.path[len(path)] not in overridden]
        return inherited | own

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text, at = node.value, node.start_mark.index
        if len(path) == 2 and path[0] == "command":
            return text  # a script gets its arguments as they were typed
        if is_param(path) and not node.style and (fix := _fix_for_param(text)):
            raise TextError(f"{dotted(path)}: {shown(text)} is ambiguous. {fix}", at)
        try:
            return self._loader.construct_object(node, deep=True)
        except (ValueError, LookupError):
            kind = node.tag.removeprefix(_TAG)
            raise TextError(f"{shown(text)} cannot be read as {kind}", at) from None


def _flows(node: yaml.Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _fix_for_param(text: str) -> str | None:
    """A param has no known type, so nothing tells the text `no` from false, or `010` from 10."""
    word = text.lower()
    if word in BOOLEANS and word not in ("true", "false"):
        return f'Write {str(BOOLEANS[word]).lower()}, or "{text}" for text'
    if re.fullmatch(r"0[0-9]{1,40}", text):
        return f'Write {int(text)}, or "{text}" for text'
    return "Use straight quotes" if text.startswith(_CURLY_QUOTES) else None


def _spend(allowance: Allowance, depth: int, value: Any, at: int) -> None:
    try:
        allowance.spend(depth, value)
    except ValueError as error:
        raise TextError(str(error), at) from None
