"""YAML: read as 1.2, with the places of its keys, and written for readers of any version."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from stabsearch.config.keys import Entry, KeyPath, TextError, child, dotted, is_param
from stabsearch.config.sizes import MAX_BYTES, Allowance
from stabsearch.config.values import BOOLEANS, shown

_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map")}
# Names that ruamel.yaml would take for something else: 2024-01-02, 0b1, 2.1_3, 7_, =.
_NAME = re.compile(r"\d+-\d|[-+]?0[bo]|[-+]0x|.*(\D_|_\D|_$)|[_=<]|[^.x]*[.x].*_")


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        word = re.sub(r"^[-+]?\.(?=\d)", "0.", (value or "").lower())  # it misses .5e3
        return super().resolve(kind, "text" if _NAME.match(word) else word, implicit)


class _Composer(Composer):
    """Stops at the limits, since parsing a megabyte to its end takes many seconds."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._allowance = Allowance()
        self.warn_double_anchors = False

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._allowance.spend(self.depth)
        return super().compose_node(parent, index)


def read_yaml(text: str, path: KeyPath = ()) -> tuple[Any, list[Entry]]:
    """Return the text's values and their places. `path` says where in a config it belongs."""
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    yaml.Composer = _Composer
    try:
        # A version line is passed over, since YAML 1.1 has octals and base 60.
        root = yaml.compose(re.sub(r"(?m)^%YAML ", "#YAML ", text))
    except ReaderError as error:
        message = f"it holds the control character {error.character:#04x}. Remove it"
        raise TextError(message, error.position) from None
    except MarkedYAMLError as error:
        message = ", ".join(filter(None, [error.context, error.problem]))
        at = getattr(error.problem_mark, "index", 0)
        hint = ". Indent with spaces, not tabs" if text[at : at + 1] == "\t" else ""
        raise TextError(message + hint, at) from None
    except (OverflowError, ValueError):
        escape = re.search(r"\\U(?!000|0010)", text)  # one that is beyond Unicode
        if not escape:
            raise
        message = "a backslash in double quotes starts an escape. Use single quotes"
        raise TextError(message, escape.start()) from None
    if root is None:
        return None, []
    entries = [Entry(path, 0, root.start_mark.index)] if path else []
    return _Builder(yaml).build(root, path, entries, len(path)), entries


class _Builder:
    """Turns nodes into values. The library's own would not know their paths, or count aliases."""

    def __init__(self, yaml: YAML) -> None:
        self._constructor = yaml.constructor
        self._allowance = Allowance()

    def build(self, node: Node, path: KeyPath, entries: list[Entry], depth: int) -> Any:
        self._allowance.spend(depth, node.value)
        if node.tag not in _KNOWN_TAGS:
            tag = shown(str(node.tag).replace(_TAG, "!!"))
            raise TextError(f"the tag {tag} is not supported. Remove it", node.start_mark.index)
        if isinstance(node, ScalarNode):
            return self._scalar(node, path)
        if isinstance(node, MappingNode):
            return self._mapping(node, path, entries, depth)
        items = []
        for index, item in enumerate(node.value):
            at = item.start_mark.index
            flows = getattr(node, "flow_style", False)
            # The items in [ ] are searched for separators as a whole.
            entries.append(Entry((*path, index), at, item.end_mark.index if flows else at))
            items.append(self.build(item, (*path, index), entries, depth + 1))
        return items

    def _mapping(self, node: Node, path: KeyPath, entries: list[Entry], depth: int) -> Any:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        merged_entries: list[Entry] = []
        for key, value in node.value:
            at = key.start_mark.index
            if not isinstance(key, ScalarNode):
                raise TextError("a key must be a name. Put text with braces in quotes", at)
            self._allowance.spend(depth, key.value)
            if key.value != "<<":
                # The library reads {seed:} as a key with a colon in it.
                bare = key.end_mark.index == value.end_mark.index and not key.style
                name = key.value.removesuffix(":") if bare else key.value
                inner = child(path, name)
                entries.append(Entry(inner, at, value.start_mark.index))
                own[name] = self.build(value, inner, entries, depth + 1)
                continue
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise TextError("`<<` takes keys, as in `<<: *defaults`", at)
                found: list[Entry] = []
                keys = self.build(source, path, found, depth + 1)
                merged_entries += [each for each in found if each.path[len(path)] not in inherited]
                inherited = keys | inherited
        # A key may override one that is merged in, so the two are not a repeat.
        overridden = {child(path, key)[-1] for key in own}
        entries += [each for each in merged_entries if each.path[len(path)] not in overridden]
        return inherited | own

    def _scalar(self, node: ScalarNode, path: KeyPath) -> Any:
        text = node.value
        at = node.start_mark.index
        if len(path) == 2 and path[0] == "command":
            return text  # a script gets its arguments as they were typed
        if is_param(path) and not node.style and (fix := _fix_for_param(text)):
            raise TextError(f"{dotted(path)}: {shown(text)} is ambiguous. {fix}", at)
        kind = str(node.tag).removeprefix(_TAG)
        try:
            typed = ScalarNode(node.tag, text.lower())
            return text if kind == "str" else self._constructor.construct_object(typed, deep=True)
        except (ValueError, LookupError, MarkedYAMLError):
            raise TextError(f"{shown(text)} cannot be read as {kind}", at) from None


def _fix_for_param(text: str) -> str | None:
    """Return the fix for an ambiguous value. A param has no type to tell `no` from false."""
    word = text.lower()
    if word in BOOLEANS and word not in ("true", "false"):
        return f'Write {str(BOOLEANS[word]).lower()}, or "{text}" for text'
    if re.fullmatch(r"0[0-9]{1,40}", text):
        return f'Write {int(text)}, or "{text}" for text'
    return "Use straight quotes" if text.startswith(("\u2018", "\u201c", "\u201e")) else None


class _Representer(SafeRepresenter):
    """Spells scalars so that YAML 1.1 reads what YAML 1.2 does."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag == _TAG + "float":
            value = re.sub(r"^(-?\d+)e", r"\1.0e", value)  # in 1.1, 1e-05 is text
        elif tag == _TAG + "str" and not _is_plain_word(value):
            style = '"'
        return super().represent_scalar(tag, value, style, anchor)


def _is_plain_word(text: str) -> bool:
    is_keyword = text.lower() in (*BOOLEANS, "y", "n", "null")
    return not is_keyword and re.fullmatch(r"[A-Za-z][\w./-]*", text) is not None


def write_yaml(values: Any) -> str:
    """Return the values as YAML in block style, with their keys in the order given."""
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False
    yaml.allow_unicode = False
    yaml.width = MAX_BYTES
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()
