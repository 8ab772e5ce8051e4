"""Run trials, store them, and add them to the evidence. One that is stored is not run again.

Trials join the evidence in the order in which they were due to end, whatever the order in which
they did. So a sweep decides the same however its workers' speeds vary.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome, Trial, TrialResult, TrialSpec
from stabsearch.mapping.evidence import History
from stabsearch.store.journal import Journal
from stabsearch.sweep.pool import Pool

IDENTICAL_ERRORS = 12
# Trials wait in a queue, one for this many slots, to fill a slot whose trial ends before its turn.
SLOTS_PER_QUEUED = 3
# More slots than this would spend most of their time waiting for the slowest, so they do not.
MOST_SLOTS_IN_ORDER = 8


@dataclass(eq=False)
class _Launch:
    spec: TrialSpec
    due: float
    trial: Trial | None = None


class Runner:
    def __init__(self, pool: Pool, journal: Journal, history: History) -> None:
        self._pool = pool
        self._journal = journal
        self._history = history
        # What an earlier command could not run is tried again: its cause may have been mended.
        self._stored = {t.spec: t for t in journal.trials if t.result.is_evidence}
        self._errors = deque[str | None](maxlen=IDENTICAL_ERRORS)
        self._launches = list[_Launch]()
        self._queue = deque[_Launch]()
        self._running = dict[int, _Launch]()
        self._clock = 0.0

    @property
    def pending(self) -> list[TrialSpec]:
        """Those that were launched, and have not yet joined the evidence."""
        return [launch.spec for launch in self._launches]

    @property
    def has_room(self) -> bool:
        slots = self._pool.slots
        return len(self._launches) < slots + self._keeps_order * (slots // SLOTS_PER_QUEUED)

    def launch(self, spec: TrialSpec) -> None:
        # A step's time grows with its cost, but less than in proportion.
        duration = spec.steps * math.sqrt(self._pool.budget.prices.of_step(spec.settings.cell))
        launch = _Launch(spec, self._clock + duration)
        self._launches.append(launch)
        self._queue.append(launch)
        self._fill_slots()

    def wait(self) -> Trial:
        """Block until the trial whose turn it is has ended."""
        while not (trial := (first := min(self._launches, key=self._turn)).trial):
            for number, result in self._pool.collect().items():
                self._running.pop(number).trial = self._journal.finish(number, result)
            self._fill_slots()
        self._launches.remove(first)
        self._clock = first.due
        self._stored[trial.spec] = trial
        self._add([trial])
        self._refuse_identical_errors(trial.result)
        return trial

    def run(
        self, specs: Sequence[TrialSpec], until: Callable[[Trial], bool] | None = None
    ) -> list[Trial]:
        """Run these, starting no more once one satisfies `until`."""
        specs = list(dict.fromkeys(specs))
        done = {spec: self._stored[spec] for spec in specs if spec in self._stored}
        self._pool.budget.require(specs)
        self._add(list(done.values()))
        is_over = until and any(map(until, done.values()))
        waiting = [] if is_over else [spec for spec in specs if spec not in done]
        while waiting or self._launches:
            while waiting and (not until or len(self._launches) < self._pool.slots):
                self.launch(waiting.pop(0))
            trial = self.wait()
            done[trial.spec] = trial
            if until and until(trial):
                waiting.clear()
        return [done[spec] for spec in specs if spec in done]

    @property
    def _keeps_order(self) -> bool:
        return self._pool.slots <= MOST_SLOTS_IN_ORDER

    def _turn(self, launch: _Launch) -> float:
        return launch.due if self._keeps_order else launch.trial is None

    def _fill_slots(self) -> None:
        while self._queue and self._pool.has_free_slot:
            launch = self._queue.popleft()
            number = self._journal.start(launch.spec)
            self._running[number] = launch
            self._pool.submit(number, launch.spec)

    def _add(self, trials: Sequence[Trial]) -> None:
        self._history.add(trials)
        self._pool.budget.charge_trials(trials)

    def _refuse_identical_errors(self, result: TrialResult) -> None:
        did_not_start = result.outcome is Outcome.ERROR and not result.crashed
        self._errors.append(result.headline if did_not_start else None)
        if self._errors.count(result.headline) == IDENTICAL_ERRORS:
            raise StabsearchError(
                f"{IDENTICAL_ERRORS} trials in a row ended with the same error:\n{result.detail}"
            )
