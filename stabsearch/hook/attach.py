"""Start the instrument in a script's process, once the script has imported torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

from .imports import patch_on_import

# The module whose `start` attaches the instrument, and the folder that holds its orders.
ENTRY_VARIABLE = "STABSEARCH_ATTACH"
FOLDER_VARIABLE = "STABSEARCH_ATTACH_FOLDER"
# A file in that folder, with the reason why this Python cannot load the instrument.
UNABLE = "unable"
# And one that says that without the instrument the job would run with other settings.
REQUIRED = "required"
OLDEST_PYTHON = (3, 11)


class ImportLog:
    """The libraries that this process imports, so that another can import them ahead of time."""

    def __init__(self) -> None:
        self.imports: list[tuple[str, dict[str, str]]] = []
        self.began = time.monotonic()
        self.seconds = 0.0
        self._environment: dict[str, str] = {}
        self._is_inside = False

    def keep(self) -> None:
        execute = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            if self._is_inside or "-packages/" not in loader.path:
                execute(loader, module)
                return
            now = dict(os.environ)
            changes = {name: now[name] for name in now if self._environment.get(name) != now[name]}
            self.imports.append((module.__name__, changes))
            began = time.monotonic()
            self._is_inside = True
            try:
                execute(loader, module)
            finally:
                self._is_inside = False
                self._environment = dict(os.environ)
                self.seconds += time.monotonic() - began

        SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]


IMPORTS = ImportLog()


def install_from_environment() -> None:
    if ENTRY_VARIABLE in os.environ:
        patch_on_import({"torch": lambda torch: start()})
        IMPORTS.keep()


def start() -> None:
    try:
        entry = load(os.environ[ENTRY_VARIABLE])
    except (ImportError, AttributeError) as error:
        folder = os.environ[FOLDER_VARIABLE]
        reason = f"its Python cannot load the instrument ({error})"
        if os.path.exists(os.path.join(folder, REQUIRED)):
            sys.exit(f"stabsearch: the tested settings cannot be applied: {reason}.")
        with open(os.path.join(folder, UNABLE), "w") as file:
            file.write(reason)
    else:
        entry.start(os.environ[FOLDER_VARIABLE], IMPORTS)


def load(name: str) -> ModuleType:
    """Import one of our modules, though stabsearch may not be installed for this Python."""
    if sys.version_info < OLDEST_PYTHON:
        raise ImportError("that needs Python 3.11 or later")
    if "stabsearch" not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec = importlib.util.spec_from_file_location(
            "stabsearch", os.path.join(package, "__init__.py")
        )
        assert spec and spec.loader
        sys.modules["stabsearch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["stabsearch"])
    return importlib.import_module(name)
