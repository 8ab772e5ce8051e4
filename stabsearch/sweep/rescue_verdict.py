"""What a rescue says of the job as it stands."""

from statistics import median

from stabsearch.core.summary import BaselineVerdict
from stabsearch.core.trial import Kind, Trial
from stabsearch.diagnosis.breaks import Break
from stabsearch.diagnosis.causes.growth_faults import forecast
from stabsearch.judging.relapse import WINDOW
from stabsearch.judging.tally import tally
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.late_breaks import LateBreak
from stabsearch.sweep.unjudged import why_we_cannot_tell


def verdict_on_run(evidence: Evidence, trial: Trial) -> BaselineVerdict:
    """Judge the job by one run from its checkpoint. It is never a go, since it broke once."""
    return BaselineVerdict(
        **dict(tally([trial], evidence.judgements)),
        settings=trial.spec.settings.to_dict(),
        verdict="no_go" if evidence.judgements[trial].failed else "marginal",
        reason=_reason(evidence, trial),
    )


def verdict_on_forecast(evidence: Evidence, coming: LateBreak) -> BaselineVerdict:
    """Judge a job whose run held, and is forecast to break."""
    verdict = verdict_on_run(evidence, coming.trial)
    verdict.verdict = "no_go"
    verdict.reason = (
        f"It did not break in {coming.trial.result.steps:,} steps, but is forecast to. "
        f"{forecast(coming)} Raise --within past that step, for cures to be tried."
    )
    return verdict


def verdict_on_changed_data(evidence: Evidence, found: Break) -> BaselineVerdict:
    """Judge a job that was run on past a change in its data."""
    verdict = verdict_on_run(evidence, found.trial)
    if not evidence.judgements[found.trial].outcome.survived:
        return verdict
    if found.ends_well(found.trial):
        verdict.reason = "The loss rises because the data changes, and training goes on."
    else:
        verdict.verdict = "no_go"
        verdict.reason = "Its loss rises, and does not come back."
    return verdict


def cut_off_cures(evidence: Evidence) -> list[str]:
    """Warn of the cures' runs that show nothing."""
    runs = [trial for trial in evidence.trials if trial.spec.kind is Kind.FIX]
    endings = [trial.result.outcome for trial in runs if not trial.result.is_evidence]
    if not endings:
        return []
    kinds = ", ".join(sorted(set(endings)))
    return [f"Runs of cures that were cut off show nothing: {len(endings)} ({kinds})."]


def _reason(evidence: Evidence, trial: Trial) -> str:
    judged = evidence.judgements[trial]
    result = trial.result
    if not judged.is_evidence:
        return f"It could not be run ({judged.outcome}: {result.headline})."
    if judged.failed:
        last_line = judged.detail.rpartition("\n")[2]
        return f"It broke again: {last_line.rstrip('.')}."
    if judged.run is None:
        return why_we_cannot_tell(evidence, [trial]) or judged.detail
    first = median(result.losses[:WINDOW])
    last = median(result.losses[-WINDOW:])
    return (
        f"The break did not come again in {result.steps:,} steps, in which the loss went from "
        f"{first:.3g} to {last:.3g}. If the job's healthy loss was lower, it broke before: use an "
        "earlier checkpoint. If it broke later, raise --within. Otherwise look for a faulty "
        "device, a nondeterministic kernel, or a loader or random state that the checkpoint does "
        "not restore, and go on as it is, under the guard."
    )
