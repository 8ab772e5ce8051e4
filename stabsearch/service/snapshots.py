"""The summary of a sweep, running or ended, read from its journal."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from stabsearch.config.plan import Plan
from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Summary
from stabsearch.service.models import Refusal
from stabsearch.store.folder import JOURNAL, is_sweep

if TYPE_CHECKING:
    from stabsearch.store.journal import Journal

KEPT = 8
# A running sweep is read again only after this many times as long as the last reading took.
REST = 4


@dataclass(frozen=True)
class Snapshot:
    summary: Summary
    plan: Plan
    journal_size: int
    fresh_until: float


class Snapshots:
    """Reads one sweep at a time and remembers it, since reading refits the model."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept = OrderedDict[Path, Snapshot]()

    def of(self, folder: Path, *, is_running: bool = False) -> Snapshot | None:
        """Return the sweep as it stands, or None until it has passed its preflight."""
        if not is_sweep(folder):
            return None
        with self._lock:
            size = (folder / JOURNAL).stat().st_size
            kept = self._kept.pop(folder, None)
            resting = kept and is_running and time.monotonic() < kept.fresh_until
            if not (kept and (resting or kept.journal_size == size)):
                kept = _read(folder, size)
            if kept:
                self._kept[folder] = kept
            if len(self._kept) > KEPT:
                self._kept.popitem(last=False)
            return kept


def journal_in(folder: Path) -> "Journal | None":
    # Optuna and SciPy are slow to import, and the server should be back quickly after a restart.
    from stabsearch.store.journal import Journal

    try:
        return Journal(folder, writable=False) if is_sweep(folder) else None
    except StabsearchError as error:
        raise Refusal(409, str(error)) from None


def _read(folder: Path, size: int) -> Snapshot | None:
    from stabsearch.sweep.summarise import summarise

    began = time.monotonic()
    journal = journal_in(folder)
    plan = journal.plan if journal else None
    if not (journal and plan):
        return None
    with threadpool_limits(1):  # the cores are the sweeps'
        summary = summarise(journal)
    now = time.monotonic()
    return Snapshot(summary, plan, size, now + REST * (now - began))
