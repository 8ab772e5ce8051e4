"""The parts that a stage is handed."""

from collections.abc import Sequence

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Trial
from stabsearch.diagnosis.triage import Triage
from stabsearch.mapping.evidence import Evidence, History
from stabsearch.mapping.space import Space
from stabsearch.store.journal import Journal
from stabsearch.sweep.pool import Pool
from stabsearch.sweep.probes import Probes
from stabsearch.sweep.runner import Runner


class Sweep:
    def __init__(
        self, pool: Pool, journal: Journal, trials: Sequence[Trial], *, stores_cost: bool = True
    ) -> None:
        """Decisions rest on `trials`, and on those that the stages ask for."""
        self._journal = journal
        self.history = History(space := space_of(journal), trials)
        self.plan, self.facts, self.pool, self.meter = space.plan, space.facts, pool, pool.meter
        self.meter.follow(self.history)
        self.budget = pool.budget
        self.budget.charge_trials(trials)
        self.runner = Runner(pool, journal, self.history)
        self.probe = Probes(pool, journal if stores_cost else None)
        self.triage = Triage(self.history, self.probe, journal.folder, self.meter.begin)

    @property
    def evidence(self) -> Evidence:
        return self.history.evidence

    def add_stored_trials(self) -> None:
        self.history.add(self._journal.trials)


def space_of(journal: Journal) -> Space:
    if (plan := journal.plan) is None:
        raise StabsearchError("This sweep has no trials yet. Run its command again.")
    return Space(plan, journal.facts)
