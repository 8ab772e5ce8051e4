"""Install the hook in this process."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from . import attach, launchers, optimizer, trackers
from .files import Files
from .imports import patch_on_import
from .opened import OpenedLog
from .shadow import Phase, Shadow

# Holds the arguments of `install`, as JSON.
VARIABLE = "STABSEARCH_HOOK"
OPENED_LOG = "opened"
_installed: list[tuple[Shadow, Files]] = []


def install(
    scratch: str, writable: list[str], lenient: list[str], began: float, overlaid: list[str]
) -> None:
    """Redirect writes into `scratch`, except as `Shadow` says. The kernel does so in `overlaid`."""
    shadow = Shadow(os.path.join(scratch, "shadow"), [*writable, *overlaid], lenient, began)
    log = OpenedLog(os.path.join(scratch, OPENED_LOG), ignored=writable)
    files = Files(shadow, log)
    log.note_imports()
    files.wrap_the_standard_library()
    patch_on_import({**files.library_patches(), **trackers.PATCHES})
    _installed.append((shadow, files))


def install_from_environment() -> None:
    if VARIABLE in os.environ:
        install(**json.loads(os.environ[VARIABLE]))
        launchers.install()
        optimizer.install_from_environment()
    attach.install_from_environment()


def allow_writes(overlaid: list[str]) -> None:
    """For folders that the kernel has since covered with an overlay."""
    for shadow, _ in _installed:
        shadow.allow(overlaid)


def discard_writes() -> None:
    """Go back to the user's files as they really are."""
    for shadow, files in _installed:
        with files.unwrapped():
            shadow.clear()


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Say what a factory's code is doing, which decides which of its new files are kept."""
    before = {shadow: shadow.phase for shadow, _ in _installed}
    for shadow in before:
        shadow.phase = name
    try:
        yield
    finally:
        for shadow, earlier in before.items():
            shadow.phase = earlier
