"""A folder's answers. Each stays until a later one to its question replaces it, or is refuted."""

from dataclasses import replace
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.core.settings import Settings
from stabsearch.core.summary import Conclusion
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.exclusions import excluded_by
from stabsearch.mapping.space import Space
from stabsearch.store.journal import Journal
from stabsearch.store.records import Answer
from stabsearch.sweep.context import space_of
from stabsearch.sweep.probes import has_fault
from stabsearch.sweep.verdict import keeps_margin


def evidence_of(journal: Journal) -> Evidence:
    trials = sorted(journal.trials, key=lambda trial: trial.number)
    return Evidence(space_of(journal), trials, list(excluded_by(journal.conclusion.diagnoses)))


def keep_answer(journal: Journal, *, is_whole: bool) -> None:
    """Add the journal's conclusion to its answers, if it is one."""
    plan = journal.plan
    conclusion = journal.conclusion
    if plan and (conclusion.recommended or (is_whole and _is_verdict(conclusion, plan))):
        answer = Answer(
            plan=plan,
            conclusion=conclusion,
            next_trial=journal.next_trial,
            job_cell=journal.job_cell,
            is_whole=is_whole,
        )
        journal.answers = [*(each for each in journal.answers if each.plan != plan), answer]


def review_answers(journal: Journal) -> None:
    """Before a command changes the conclusion, drop the answers that it refutes."""
    if journal.answers and journal.plan:
        journal.answers = standing_answers(journal, evidence_of(journal))


def standing_answers(journal: Journal, evidence: Evidence) -> list[Answer]:
    return [answer for answer in journal.answers if not _is_refuted(answer, evidence)]


def earlier_recommendation(journal: Journal, evidence: Evidence) -> dict[str, Any] | None:
    """One that stands where the last command gave none. A check's go yields to a sweep's pick."""
    plan = journal.plan
    own = journal.conclusion.recommended
    if own and plan and not plan.check:
        return None
    found = [each for each in standing_answers(journal, evidence) if each.conclusion.recommended]
    of_sweeps = [each for each in found if not each.plan.check]
    candidates = of_sweeps if own else of_sweeps or found
    return candidates[-1].conclusion.recommended if candidates else None


def _is_verdict(conclusion: Conclusion, plan: Plan) -> bool:
    """Not one that the same command may better: a run that was lost, or a fault, is tried again."""
    verdict = conclusion.baseline
    return bool(
        plan.check and verdict and verdict.runs and not (verdict.lost or has_fault(conclusion))
    )


def _is_refuted(answer: Answer, evidence: Evidence) -> bool:
    """Whether its setting has a fault, or later failures lie at its rate or take its margin."""
    verdict = answer.conclusion.baseline
    is_marginal = answer.plan.check and verdict and verdict.verdict == "marginal"
    fields = verdict.settings if verdict and is_marginal else answer.conclusion.recommended
    if not fields:
        return False
    settings = Settings.from_dict(fields)
    if evidence.diagnosed_in(settings.cell):
        return True
    later = [
        trial
        for trial in evidence.failures
        if trial.number >= answer.next_trial
        and trial.cell == settings.cell
        and trial.spec.warmup_steps == settings.cell.warmup_steps
    ]
    if any(trial.lr <= settings.lr for trial in later):
        return True
    if is_marginal or not later:
        return False
    as_it_was_asked = replace(evidence, space=Space(answer.plan, evidence.space.facts))
    return not keeps_margin(as_it_was_asked, settings)
