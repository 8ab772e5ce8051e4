"""Diagnose one trial of a finished sweep."""

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Conclusion, Diagnosis
from stabsearch.core.trial import Trial
from stabsearch.diagnosis.scan import scan_data
from stabsearch.diagnosis.triage import Diagnostician
from stabsearch.mapping.evidence import StabilityMap, Territory
from stabsearch.store.journal import Journal
from stabsearch.sweep.preflight import Facts
from stabsearch.sweep.runner import Runner


def diagnose_trial(runner: Runner, number: int | None) -> list[Diagnosis]:
    """With no `number`, the failure that the report leads with."""
    journal = runner.journal
    runner.trials = list(journal.trials)
    territory = Territory(runner.plan, Facts(**journal.get("facts", {})))
    stability = StabilityMap(territory, runner.trials)
    conclusion = Conclusion(**journal.get("conclusion", {}))
    if number is None and conclusion.diagnoses:
        number = conclusion.diagnoses[0].trial
        if number is None:  # the scan found it, and no trial met it
            return scan_data(runner, territory).diagnoses
    trial = _chosen(journal, stability, number)
    if trial is None:
        return []
    judged = stability.judgements[trial]
    if not judged.outcome.is_evidence:
        raise StabsearchError(f"Trial {trial.number} ended in {judged.outcome}:\n{judged.detail}")
    rounds = trial.spec.settings.cell.precision.endswith("-true")
    if not (judged.outcome.failed or rounds):
        return []
    diagnostician = Diagnostician(runner, territory, scan_data(runner, territory))
    return list(filter(None, [diagnostician.diagnose(trial, stability)]))


def _chosen(journal: Journal, stability: StabilityMap, number: int | None) -> Trial | None:
    if number is None:
        failed = [t for t, judged in stability.judgements.items() if judged.outcome.failed]
        return min(failed, key=lambda trial: trial.spec.settings.lr, default=None)
    for trial in journal.trials:
        if trial.number == number:
            return trial
    raise StabsearchError(f"There is no finished trial {number}. trials.csv lists them.")
