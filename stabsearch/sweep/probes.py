"""Run dry runs, audits, scans and replays. They are not trials, and are no part of the map."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.diagnosis.triage import DATA_CAUSES
from stabsearch.store.journal import Journal
from stabsearch.store.probes import StoredProbes, finds_fault
from stabsearch.sweep.pool import Pool


class Probes:
    def __init__(self, pool: Pool, journal: Journal | None) -> None:
        """Without a `journal`, everything is run afresh and nothing is stored."""
        self._pool = pool
        self._journal = journal
        self._stored = (
            StoredProbes(journal, replays=not has_fault(journal.conclusion)) if journal else None
        )
        self._held: dict[str, TrialResult] | None = None

    def __call__(self, specs: Sequence[TrialSpec]) -> list[TrialResult]:
        pool = self._pool
        results = dict[int, TrialResult]()
        keys = dict[int, str]()
        for index, spec in enumerate(specs):
            keys[index], result = self._stored.look_up(spec) if self._stored else ("", None)
            if result and result.scan and finds_fault(pool.run_uncounted(spec)):
                result = None  # a short run would not meet a bad sample that is new
            if result and pool.budget.affords([spec]):
                results[index] = result
                pool.budget.charge(spec, result)  # so that it decides as it did before
        waiting = [each for each in enumerate(specs) if each[0] not in results]
        while waiting or pool.running:
            # One at a time is priced, since a replay that fails early leaves more for the next.
            while waiting and pool.has_free_slot:
                if pool.budget.affords([waiting[0][1], *pool.running.values()]):
                    pool.submit(*waiting.pop(0))
                elif pool.running:
                    break
                else:
                    raise OutOfBudget
            for index, result in pool.collect().items():
                results[index] = result
                self._record(specs[index], result, keys[index])
        return [results[index] for index in range(len(specs))]

    @contextmanager
    def kept_if_passed(self) -> Iterator[None]:
        """What refused a workload must be run again, once the user has mended it."""
        self._held = held = dict[str, TrialResult]()
        yield
        self._held = None
        for key, result in held.items():
            self._keep(key, result)

    def _record(self, spec: TrialSpec, result: TrialResult, key: str) -> None:
        cost = self._pool.budget.charge(spec, result)
        if self._journal:
            self._journal.add_probe(spec.kind, round(result.steps + result.extra_steps), cost)
        self._keep(key, result)

    def _keep(self, key: str, result: TrialResult) -> None:
        if self._held is not None:
            self._held[key] = result
        elif self._stored:
            self._stored.keep(key, result)


def has_fault(conclusion: Conclusion) -> bool:
    """Whether it found a fault that no rate cures. That is sought again, in case of a repair."""
    faults = conclusion.diagnoses
    return any(each.rules_out is not None or each.cause in DATA_CAUSES for each in faults)
