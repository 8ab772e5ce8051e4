"""Installs the hook in each Python that a swept script starts. Its folder is on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install() -> None:
    package = types.ModuleType("_stabsearch_hook")
    package.__path__ = [os.path.dirname(_HERE)]
    sys.modules[package.__name__] = package
    importlib.import_module("_stabsearch_hook.handover").hand_over_if_served()
    importlib.import_module("_stabsearch_hook.install").install_from_environment()


def _run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_install()
_run_the_one_that_this_hides()
