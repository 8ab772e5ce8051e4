"""The parts that a stage is handed."""

from collections.abc import Sequence

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import BaselineVerdict
from stabsearch.core.trial import Trial, TrialSpec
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
        space = space_of(journal)
        self.history = History(space, trials)
        self.plan = space.plan
        self.facts = space.facts
        self.pool = pool
        self.meter = pool.meter
        self.meter.follow(self.history)
        self.budget = pool.budget
        self.budget.charge_trials(trials)
        self.runner = Runner(pool, journal, self.history)
        self.probe = Probes(pool, journal if stores_cost else None)
        self.triage = Triage(self.history, self.probe, journal.folder, self.meter.begin)

    @property
    def evidence(self) -> Evidence:
        return self.history.evidence

    def decide(self, question: str, value: int) -> int:
        """Store a decision that rests on the clock. A resumed sweep is given the stored one.

        Every other decision follows from the stored trials, and so is made the same way again.
        False means "not yet" and is left open. A count of 0 is stored like any other.
        """
        key = f"{question}, after {len(self.evidence.trials)} trials"
        if value is not False and key not in self._journal.decisions:
            self._journal.decisions |= {key: value}
        return self._journal.decisions.get(key, value)

    def run_affordable(self, specs: Sequence[TrialSpec]) -> bool:
        """Run the first of the new ones, as far as they can be paid for. False for none."""
        known = {trial.spec for trial in self.evidence.trials}
        new = [spec for spec in dict.fromkeys(specs) if spec not in known]
        while new and not self.budget.affords(new):
            new.pop()
        return bool(new and self.runner.run(new))

    def look_into_suspects(self) -> None:
        with self.budget.on_top():
            self.triage.look_into_suspects()

    def look_into_learning(self) -> None:
        with self.budget.on_top():
            self.triage.look_into_learning()

    def explain(self, verdict: BaselineVerdict | None) -> None:
        """The baseline's failure, and the others as far as the budget goes."""
        self.look_into_suspects()
        with self.budget.on_top(verdict is not None and verdict.verdict == "no_go"):
            self.triage.explain(verdict, only=self.plan.baseline if self.plan.check else None)

    def add_stored_trials(self) -> None:
        self.history.add(self._journal.trials)


def space_of(journal: Journal) -> Space:
    if (plan := journal.plan) is None:
        raise StabsearchError("This sweep has no trials yet. Run its command again.")
    return Space(plan, journal.facts)
