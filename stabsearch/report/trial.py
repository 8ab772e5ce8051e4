"""What is said of one trial."""

from dataclasses import replace

from stabsearch.core.summary import Diagnosis, Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.report.answer import Answer, Tone
from stabsearch.report.diagnosis import applies_to, explain
from stabsearch.report.wording import outcome_of, subject


def trial_cards(summary: Summary, trial: TrialRow) -> list[Answer]:
    """How one trial ended, and why."""
    ending = f"Ran all its {trial.steps:,} steps."
    if trial.steps < trial.planned_steps:
        ending = f"Ended at step {trial.steps:,} of {trial.planned_steps:,}."
    lines = [
        f"{ending} Seed {trial.seed}; a {trial.kind} trial.",
        f"Phase of the first bad value: {trial.phase}." if trial.phase else "",
        trial.detail,
    ]
    tone: Tone = "good" if trial.outcome is Outcome.STABLE else "unsure"
    own = Answer(
        f"Outcome: {outcome_of(trial)}",
        subject(summary, trial.settings),
        "bad" if trial.failed else "unsure" if trial.degraded else tone,
        [line for line in lines if line],
    )
    return [own, *filter(None, [_cause_of(trial, summary)])]


def diagnosis_of(trial: TrialRow, summary: Summary) -> Diagnosis | None:
    """Its own, or else that of a trial which failed in the same way, if it holds for this one."""
    own = [each for each in summary.diagnoses if each.trial == trial.number]
    alike = [each for each in summary.diagnoses if trial.number in each.trials]
    return next(iter(own or [each for each in alike if applies_to(each, trial, summary)]), None)


def _cause_of(trial: TrialRow, summary: Summary) -> Answer | None:
    diagnosis = diagnosis_of(trial, summary)
    if not diagnosis:
        advice = f"To replay it, give --trial {trial.number} to `stabsearch diagnose`."
        return Answer("It has not been replayed", "", "plain", [advice]) if trial.failed else None
    answer = explain(diagnosis)
    if diagnosis.trial in (None, trial.number):
        return answer
    other = (
        f"Trial {diagnosis.trial} failed in the same way, and was replayed. What follows is of it."
    )
    return replace(answer, lines=[other, *answer.lines])
