"""Load a user's factory, and check its arguments."""

import dis
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, suggest

Factory = Callable[..., Any]


def load_factory(target: str) -> Factory:
    """`target` is `/path/to/file.py:function` or `package.module:function`."""
    source, _, name = target.rpartition(":")
    module = _load_file(Path(source)) if source.endswith(".py") else _import(source)
    factory: Factory | None = getattr(module, name, None)
    if not callable(factory):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise StabsearchError(f"{source} has no function '{name}'. {suggest(name, functions)}")
    return factory


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and (name + ".").startswith(error.name + "."):
            raise StabsearchError(
                f"There is no module '{name}'. For a file, write `{name}.py:function`."
            ) from None
        raise


def _load_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # so that it finds its neighbours, as a script would
    name = path.stem if path.stem not in sys.modules else f"stabsearch_workload_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def unread_params(factory: Factory, names: list[str]) -> list[str]:
    """Refuse params that the factory does not take, and list those that it never reads."""
    signature = inspect.signature(factory)
    accepted = list(signature.parameters)[1:]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in names:
        if name not in accepted and not takes_any:
            raise StabsearchError(
                f"The factory has no argument '{name}'. Add it as a keyword argument, or correct "
                f"its name in the config. {suggest(name, accepted)}"
            )
    try:
        signature.bind(None, **dict.fromkeys(names))
    except TypeError as error:
        raise StabsearchError(
            f"The factory cannot be called as `factory(trial, **params)`: {error}. It takes the "
            "trial first; give its other arguments a default, or values under space.params."
        ) from None
    function = inspect.unwrap(factory)
    if not inspect.isfunction(function) or "locals" in function.__code__.co_names:
        return []
    read = set(function.__code__.co_cellvars)
    for instruction in dis.get_instructions(function):
        if "LOAD_FAST" in instruction.opname:
            value = instruction.argval
            read.update(value if isinstance(value, tuple) else [value])
    return [name for name in names if name in accepted and name not in read]
