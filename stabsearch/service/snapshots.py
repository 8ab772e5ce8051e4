"""The summary of a sweep, running or ended, read from its journal."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Summary
from stabsearch.service.models import Refusal
from stabsearch.store.folder import JOURNAL, is_sweep

KEPT = 8
# A running sweep is read again only after this many times as long as the last reading took.
REST = 4


@dataclass(frozen=True)
class _Snapshot:
    summary: Summary
    journal_size: int
    fresh_until: float


class Snapshots:
    """Reading refits the model, so it is done for one sweep at a time, and remembered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept = OrderedDict[Path, _Snapshot]()

    def of(self, folder: Path, *, is_running: bool = False) -> Summary | None:
        """None until the sweep has passed its preflight."""
        if not is_sweep(folder):
            return None
        with self._lock:
            size, kept = (folder / JOURNAL).stat().st_size, self._kept.pop(folder, None)
            resting = kept and is_running and time.monotonic() < kept.fresh_until
            if not (kept and (resting or kept.journal_size == size)):
                kept = _read(folder, size)
            if kept:
                self._kept[folder] = kept
            if len(self._kept) > KEPT:
                self._kept.popitem(last=False)
            return kept.summary if kept else None


def _read(folder: Path, size: int) -> _Snapshot | None:
    # Optuna and scipy are slow to import, and the server should be back quickly after a restart.
    from stabsearch.store.journal import Journal
    from stabsearch.sweep.summarise import summarise

    began = time.monotonic()
    try:
        journal = Journal(folder, writable=False)
    except StabsearchError as error:
        raise Refusal(409, str(error)) from None
    if journal.plan is None:
        return None
    with threadpool_limits(1):  # the cores are the sweeps'
        summary = summarise(journal)
    now = time.monotonic()
    return _Snapshot(summary, size, now + REST * (now - began))
