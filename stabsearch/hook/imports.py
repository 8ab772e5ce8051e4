"""Act on a module once the user's code has imported it, and never import it sooner."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType

Patch = Callable[[ModuleType], None]


def patch_on_import(patches: dict[str, Patch]) -> None:
    """Calls each patch with the module of its name, now if that is already imported."""
    execute = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        name = module.__name__
        execute(loader, module)
        if name in patches:
            patches[name](sys.modules.get(name, module))

    SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
