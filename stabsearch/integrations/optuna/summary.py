"""The report of any study: its map, and what its records cannot tell."""

import math
import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

import stabsearch
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.settings import Cell, describe, format_rate, round_down
from stabsearch.core.summary import Cost, RegionEntry, Summary
from stabsearch.core.trial import Outcome, Trial
from stabsearch.integrations.optuna.evidence import (
    StudyEvidence,
    all_trials,
    best_trial,
    shared_space,
    sign_of,
)
from stabsearch.integrations.optuna.grid import is_seed
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.integrations.optuna.reports import as_rate, rate_name
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.region import region_of
from stabsearch.store.journal import Journal, last_ending
from stabsearch.sweep.coverage import inferred_cells
from stabsearch.sweep.summarise import summarise, trial_row

_ENDINGS = {
    TrialState.FAIL: "in state FAIL",
    TrialState.PRUNED: "PRUNED with no report",
    TrialState.COMPLETE: "COMPLETE but far shorter than the others",
}


def summarise_study(study: optuna.Study, lr: str | None) -> Summary:
    if not isinstance(study, optuna.Study):
        raise StabsearchError(
            f"from_study takes an Optuna study, not a {type(study).__name__}. For Ray Tune pass "
            "`searcher.study`, and for a sweep's folder use ss.load."
        )
    if journal := Journal.of_study(study):
        return summarise(journal)
    trials = all_trials(study)
    lr = rate_name(trials, lr)
    _refuse_without_rates(trials, lr)
    read = StudyEvidence(trials, lr, sign_of(study))
    evidence = read.evidence
    plan = evidence.space.plan
    region = region_of(evidence)
    _cap_safe_rates(region, read)
    steps = sum(trial.result.steps for trial in evidence.trials)
    outcomes = Counter(judged.outcome.value for judged in evidence.judgements.values())
    return Summary(
        source="study",
        command="run",
        workload=study.study_name,
        name="Optuna study" if study.study_name.startswith("no-name-") else study.study_name,
        date=last_ending(read.used),
        reason="A study gives a map. `stabsearch run` confirms a setting for a whole job.",
        unswept=evidence.space.facts.ignored,
        trial_steps=plan.trial_steps,
        job_steps=plan.job_steps,
        attempts=[],
        progress_judged=evidence.progress_judged,
        outcomes=dict(outcomes.most_common()),
        warnings=list(_warnings(read)),
        notes=list(_notes(read, trials, study)),
        not_tested=[
            "Longer runs, which break at lower rates.",
            *inferred_cells(list(region.values())),
            "The data and the weights, so no cause is named.",
        ],
        environment={
            "stabsearch": stabsearch.__version__,
            "python": platform.python_version(),
            "optuna": optuna.__version__,
        },
        cost=Cost(
            trials=len(evidence.trials),
            steps=steps,
            search_trials=len(evidence.trials),
            search_steps=steps,
            seconds=round(sum(trial.result.seconds for trial in evidence.trials), 1),
        ),
        region=list(region.values()),
        trials=[trial_row(trial, evidence) for trial in evidence.trials],
    )


def _refuse_without_rates(trials: Sequence[FrozenTrial], lr: str) -> None:
    ended = [trial for trial in trials if trial.state.is_finished()]
    names = dict.fromkeys(name for trial in ended for name in trial.params)
    if not ended:
        raise StabsearchError("The study has no finished trial. Run some first.")
    if lr not in names:
        raise StabsearchError(
            f"The study has no parameter named {lr!r}. Give the learning rate's name as "
            f'lr="NAME". {suggest(lr, names)}'
        )
    if not any(as_rate(trial.params.get(lr)) for trial in ended):
        raise StabsearchError(
            f"The study's {lr!r} is never a number above 0, so it is not a learning rate. Suggest "
            "the rate itself, with `log=True`, and not its logarithm."
        )


def _cut_short(evidence: Evidence) -> list[Trial]:
    return [trial for trial in evidence.trials if trial.result.outcome is Outcome.STALLED]


def _is_sparse(evidence: Evidence) -> bool:
    longest = max((len(trial.result.losses) for trial in evidence.survivors), default=math.inf)
    return longest < STUDY.dense_reports


def _cap_safe_rates(region: Mapping[Cell, RegionEntry], read: StudyEvidence) -> None:
    """Lower the safe rates where trials off the map may be failures, or those on it dead."""
    evidence = read.evidence
    judged = evidence.judgements
    has_gaps = _cut_short(evidence) or not all(each.is_evidence for each in judged.values())
    cap = _cap_for_every_cell(read)
    params = {trial.number: trial.params for trial in read.used}
    alive = [params[trial.number] for trial, failed in evidence.labels.items() if not failed]
    untried = read.grid.untried_ends(alive)
    for cell, entry in region.items():
        if not entry.lr_safe:
            continue
        levels = cell.axes().items()
        if ends := dict(each for each in levels if each in untried):
            entry.lr_safe = None
            entry.reason = (
                f"no trial survived with {describe(ends)} itself, only with milder values, so "
                "nothing is called safe"
            )
        else:
            survived = [evidence.highest_survivor[level] for level in levels] if has_gaps else []
            entry.lr_safe = round_down(min(entry.lr_safe, cap, *survived))


def _cap_for_every_cell(read: StudyEvidence) -> float:
    evidence = read.evidence
    best = best_trial(evidence)
    caps = [best.lr] if best and _is_sparse(evidence) else []
    if _pooled(read):  # any cell may hold the values that failed
        caps += [trial.lr / SEARCH.below_failures for trial in evidence.failures]
    return min(caps, default=math.inf)


def _pooled(read: StudyEvidence) -> set[str]:
    """The parameters that are no axis of the map."""
    names = {name for trial in read.used for name in trial.params if not is_seed(name)}
    return names - {read.lr, *read.grid.axes}


def _warnings(read: StudyEvidence) -> Iterator[str]:
    evidence = read.evidence
    states = {trial.number: trial.state for trial in read.used}
    unexplained = [trial for trial in evidence.trials if trial.result.outcome is Outcome.ERROR]
    for state, ending in _ENDINGS.items():
        for counted in (True, False):
            group = [
                t for t in unexplained if (states[t.number], t.result.crashed) == (state, counted)
            ]
            effect = (
                "Such trials keep to high rates, so the map counts them as failures."
                if counted
                else "Such trials are off the map, so no rate is called safe above the survivors."
            )
            if group:
                yield (
                    f"{_counted(group)} {ending}, and Optuna does not record why: a "
                    f"NaN, an exception and an interruption look alike. {effect} To have a NaN "
                    "known, pass it to trial.report."
                )
    if _is_sparse(evidence):
        yield (
            f"No trial reported {STUDY.dense_reports} values, so one that stayed finite but died "
            "may pass as stable, and the limits may be too high. No rate above the best trial's is "
            "called safe. Call trial.report(loss, step) from the first step on."
        )


def _notes(
    read: StudyEvidence, trials: Sequence[FrozenTrial], study: optuna.Study
) -> Iterator[str]:
    if pruned := _cut_short(read.evidence):
        yield (
            f"{_counted(pruned)} cut short with no sign of a failure. Such trials count "
            "neither as failures nor as survivors, so no rate is called safe above those that ran "
            "in full."
        )
    if running := sum(trial.state is TrialState.RUNNING for trial in trials):
        yield f"Left out, since they are still RUNNING or were killed: {running} of the trials."
    if lacking := sum(trial.state.is_finished() for trial in trials) - len(read.used):
        yield f"Left out, since they lack a rate or another parameter: {lacking} of the trials."
    names = _pooled(read)
    shared = shared_space(read.used)
    for why, pooled in [
        ("only some trials have them", names - shared.keys()),
        (f"the map would pass {STUDY.max_cells:,} cells", names & shared.keys()),
    ]:
        if pooled:
            yield (
                f"These are no axes of the map, since {why}: {', '.join(sorted(pooled))}. "
                "They may move its limits, so no rate is called safe above the lowest failure."
            )
    if moved := read.grid.moved_in(trial.params for trial in read.used):
        yield f"Each trial is placed at the map's nearest value of: {', '.join(moved)}."
    if len(study.directions) > 1:
        yield "The study has several objectives, and the first was read."
    if sign_of(study) < 0:
        yield "The study maximises, so its values are shown negated, as losses."


def _counted(trials: Sequence[Trial]) -> str:
    low, high = (format_rate(end(trial.lr for trial in trials)) for end in (min, max))
    if len(trials) == 1:
        return f"Trial {trials[0].number}, at lr {low}, is"
    rates = low if high == low else f"{low} to {high}"
    return f"{len(trials)} trials, at lr {rates}, are"
