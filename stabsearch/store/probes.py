"""The results of a sweep's preflight, scan and replays, kept so that a resume need not run them."""

import hashlib
from collections import Counter
from dataclasses import replace
from importlib.metadata import version

from pydantic import ConfigDict, TypeAdapter, ValidationError

import stabsearch
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.store.journal import Journal
from stabsearch.store.journal_file import uninterrupted

_PREFIX = "stabsearch:probe:"
# A dataclass takes no config by itself, and inherits one from what holds it.
_RESULTS = TypeAdapter(list[TrialResult], config=ConfigDict(ser_json_inf_nan="constants"))
_CONFIG_KEYS = ("device", "executor", "ray", "loss_pattern")


def finds_fault(result: TrialResult) -> bool:
    """Whether it is a scan that found anything wrong with the data."""
    scan = result.scan
    return bool(
        scan and (scan.batch or scan.remainders or scan.outliers or scan.origin_in_evaluation)
    )


class StoredProbes:
    """They are only a cache: one that is missing, or of another shape, is run again."""

    def __init__(self, journal: Journal, *, replays: bool) -> None:
        """Without `replays`, only dry runs are taken from it."""
        self._storage = journal.study._storage
        self._study_id = journal.study._study_id
        config = journal.source.config if journal.definition else {}
        versions = stabsearch.__version__, version("torch")
        self._setting = repr((journal.definition, versions, [*map(config.get, _CONFIG_KEYS)]))
        # Until a folder has trials, nothing ties it to the data that it began with.
        stored = self._storage.get_study_system_attrs(self._study_id) if journal.trials else {}
        self._stored = dict(stored)
        self._replays = replays
        self._asked = Counter[str]()

    def look_up(self, spec: TrialSpec) -> tuple[str, TrialResult | None]:
        """Its key, and its result. A replay that is asked for twice has two."""
        text = f"{self._setting} {spec!r}"
        self._asked[text] += 1
        key = _PREFIX + hashlib.sha256(f"{text} {self._asked[text]}".encode()).hexdigest()[:32]
        if spec.experiment and not self._replays:
            return key, None
        try:
            return key, _RESULTS.validate_json(self._stored.get(key) or "")[0]
        except ValidationError:
            return key, None

    @uninterrupted()
    def keep(self, key: str, result: TrialResult) -> None:
        """Not an error, nor a fault of the data: either may have been mended by the next time."""
        replay = result.replay
        if replay:
            result = replace(
                result, replay=replace(replay, batch=replace(replay.batch, archive=None))
            )
        is_kept = result.is_evidence and not (finds_fault(result) or result.declared)
        text = _RESULTS.dump_json([result]).decode() if is_kept else None
        self._storage.set_study_system_attr(self._study_id, key, text)
