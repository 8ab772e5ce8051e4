"""Diagnose one trial of a finished sweep."""

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Diagnosis
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.pool import Pool


def diagnose_trial(pool: Pool, journal: Journal, number: int | None) -> list[Diagnosis]:
    """Diagnose that trial, or with no `number` the failure that the report leads with."""
    sweep = Sweep(pool, journal, journal.trials, stores_cost=False)
    evidence = sweep.evidence
    if number is None and (reported := journal.conclusion.diagnoses):
        number = reported[0].trial
        if number is None:  # the scan or an audit found it, and no trial met it
            sweep.triage.scan()
            sweep.triage.audit_space()
            return sweep.triage.diagnoses
    if number is None:
        if not evidence.failures:
            return []
        number = min(evidence.failures, key=lambda each: each.lr).number
    trial = next((each for each in evidence.trials if each.number == number), None)
    if trial is None:
        raise StabsearchError(f"There is no finished trial {number}. trials.csv lists them.")
    judged = evidence.judgements[trial]
    if not judged.is_evidence:
        raise StabsearchError(f"Trial {trial.number} ended in {judged.outcome}:\n{judged.detail}")
    sweep.triage.audit(trial.spec.settings)
    if judged.failed:
        sweep.triage.scan()
    if found := sweep.triage.diagnose(trial, evidence):
        return [found]
    sweep.triage.look_into_learning()
    return sweep.triage.diagnoses
