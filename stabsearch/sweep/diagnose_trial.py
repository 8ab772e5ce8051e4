"""Diagnose one trial of a finished sweep."""

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Diagnosis
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.pool import Pool


def diagnose_trial(pool: Pool, journal: Journal, number: int | None) -> list[Diagnosis]:
    """With no `number`, the failure that the report leads with."""
    sweep = Sweep(pool, journal, journal.trials)
    evidence = sweep.evidence
    if number is None and (reported := journal.conclusion.diagnoses):
        number = reported[0].trial
        if number is None:  # the scan found it, and no trial met it
            return sweep.triage.scan().diagnoses
    if number is None:
        trial = min(evidence.failures, key=lambda each: each.lr, default=None)
    elif not (trial := next((each for each in evidence.trials if each.number == number), None)):
        raise StabsearchError(f"There is no finished trial {number}. trials.csv lists them.")
    if trial is None:
        return []
    judged = evidence.judgements[trial]
    if not judged.outcome.is_evidence:
        raise StabsearchError(f"Trial {trial.number} ended in {judged.outcome}:\n{judged.detail}")
    if not (judged.outcome.failed or trial.cell.precision.endswith("-true")):
        return []
    sweep.triage.scan()
    return list(filter(None, [sweep.triage.diagnose(trial, evidence)]))
