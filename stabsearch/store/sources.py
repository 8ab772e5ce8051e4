"""Digests of the parts of a factory's source, so that a change can be named. Nothing is run."""

import ast
import dis
import functools
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_PLAIN = (bool, int, float, str, type(None))


def digests_of_files(factory: str, base_dir: Path) -> dict[str, str]:
    """Each definition in the factory's file, and in the modules beside it that it imports.

    Comments and layout do not count. Empty where the source cannot be found or parsed.
    """
    source = factory.rpartition(":")[0]
    first = Path(source) if source.endswith(".py") else _module_file(source, base_dir)
    if first is None:
        return {}
    parts: dict[str, str] = defaultdict(str)
    files = [first]
    for path in files:  # it grows as imports are found
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            if path == first:
                return {}
            continue
        for statement in tree.body:
            parts[f"{_name_of(statement)} in {path.name}"] += ast.unparse(statement)
        for found in _imported(tree, path, [first.parent, base_dir]):
            if found not in files:
                files.append(found)
    return {name: _digest(text) for name, text in parts.items()}


def digests_of_function(factory: Any) -> dict[str, str]:
    """A notebook's factory, with the plain values and its module's functions that it uses."""
    parts: dict[str, str] = {}
    if isinstance(factory, functools.partial):
        given = [*enumerate(factory.args), *factory.keywords.items()]
        parts |= {f"the argument `{k}`": repr(v) for k, v in given if _is_plain(v)}
        factory = factory.func
    functions = [factory] if isinstance(factory, FunctionType) else []
    for function in functions:  # it grows as calls are found
        parts[f"`{function.__qualname__}`"] = _text_of(function.__code__) + repr(
            [value for value in _defaults(function) if _is_plain(value)]
        )
        for name, value in _used_by(function):
            if _is_plain(value):
                parts[f"`{name}`"] = repr(value)
            elif getattr(value, "__module__", None) == factory.__module__:
                members = vars(value).values() if inspect.isclass(value) else [value]
                found = [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]
                functions += [
                    each
                    for each in found
                    if isinstance(each, FunctionType)
                    and each.__globals__ is factory.__globals__
                    and each not in functions
                ]
    return {name: _digest(text) for name, text in parts.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _name_of(statement: ast.stmt) -> str:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return f"`{name}`"
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return f"`{name}`"
        case ast.Import() | ast.ImportFrom():
            return "the imports"
    return "the top-level code"


def _module_file(name: str, root: Path) -> Path | None:
    stem = root.joinpath(*name.split("."))
    candidates = [stem.parent / f"{stem.name}.py", stem / "__init__.py"]
    return next((path for path in candidates if path.is_file()), None)


def _imported(tree: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        names = []
        places = roots
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
            places = list(path.parents)[node.level - 1 : node.level] if node.level else roots
        for name in names:
            if name.partition(".")[0] != "stabsearch":
                yield from filter(None, (_module_file(name, place) for place in places))


def _is_plain(value: Any, depth: int = 3) -> bool:
    """A setting, as opposed to data: small, and with a `repr` that says all there is to it."""
    if type(value) in (tuple, list, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and len(items) <= 200 and all(_is_plain(each, depth - 1) for each in items)
    return type(value) in _PLAIN


def _defaults(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _text_of(code: CodeType) -> str:
    """What the code does, without the line numbers and file names that a rerun cell changes."""
    words = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, frozenset):
            value = sorted(map(repr, value))  # its order differs between processes
        words += [instruction.opname, _text_of(value) if inspect.iscode(value) else repr(value)]
    return " ".join(words)


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                yield instruction.argval, function.__globals__[instruction.argval]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
