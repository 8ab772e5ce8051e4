"""Build the one summary from a journal. Trials are judged afresh from their stored curves."""

import platform
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import stabsearch
from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell, round_down
from stabsearch.core.summary import Conclusion, Cost, RegionEntry, Summary, TrialRow
from stabsearch.core.trial import Kind, Trial
from stabsearch.judging.tally import assess
from stabsearch.judging.trends import FP16_MAX
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.exclusions import excluded_by
from stabsearch.mapping.region import region_of
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import space_of


def summarise(journal: Journal) -> Summary:
    space, conclusion = space_of(journal), journal.conclusion
    plan, facts = space.plan, space.facts
    trials = sorted(journal.trials, key=lambda trial: trial.number)
    evidence = Evidence(space, trials, list(excluded_by(conclusion.diagnoses)))
    region = region_of(evidence)
    _add_job_estimates(region, conclusion)
    attempts = defaultdict(list)
    for trial in trials:
        if trial.spec.kind is Kind.CONFIRM:
            attempts[trial.spec.settings, trial.spec.steps].append(trial)
    outcomes = Counter(judged.outcome.value for judged in evidence.judgements.values())
    conclusion.notes += facts.notes
    conclusion.warnings += _lost_trial_warnings(trials) + _headroom_warnings(trials, conclusion)
    if evidence.by_cell and outcomes["stable"] and not evidence.progress_judged:
        conclusion.notes.append(
            "Progress was not judged: no setting's loss fell, so this rests on stability alone."
        )
    versions = {"stabsearch": stabsearch.__version__, "python": platform.python_version()}
    return Summary(
        **dict(conclusion),
        command="check" if plan.check else "run",
        workload=plan.label,
        launch_style=facts.launch,
        unswept=[name for name in facts.ignored if plan.command],
        trial_steps=plan.trial_steps,
        job_steps=plan.job_steps,
        attempts=[
            assess(runs, evidence.judgements, plan.confirm_runs) for runs in attempts.values()
        ],
        progress_judged=evidence.progress_judged,
        outcomes=dict(outcomes.most_common()),
        not_tested=_not_tested(plan, facts, conclusion, list(region.values())),
        environment=versions | facts.environment,
        cost=_cost(journal),
        region=list(region.values()),
        trials=[_row(trial, evidence) for trial in trials],
    )


def _add_job_estimates(region: dict[Cell, RegionEntry], conclusion: Conclusion) -> None:
    """The fall with length is measured in one cell, and assumed for the others."""
    horizon = conclusion.horizon or (conclusion.baseline and conclusion.baseline.horizon)
    if not horizon or not horizon.lr_limit:
        return
    for cell, entry in region.items():
        if entry.lr_safe and entry.lr_limit:
            measured = cell.to_dict() == horizon.cell
            scale = 1.0 if measured else entry.lr_limit / horizon.lr_limit
            entry.lr_safe_job = min(entry.lr_safe, round_down(horizon.lr_safe_job * scale))
            entry.job_extrapolated = horizon.extrapolated or not measured


def _lost_trial_warnings(trials: Sequence[Trial]) -> list[str]:
    lost = defaultdict(list)
    for trial in trials:
        if not trial.result.outcome.is_evidence:
            lost[trial.result.outcome].append(trial)
    return [
        f"{len(group)} of the trials ended in {outcome}, and say nothing about stability. "
        f"Trial {group[0].number}: {group[0].result.last_line[:200]}"
        for outcome, group in lost.items()
    ]


def _headroom_warnings(trials: Sequence[Trial], conclusion: Conclusion) -> list[str]:
    """Finite so far, but close to fp16's limit in a setting that the user may launch."""
    launched = [conclusion.recommended, conclusion.baseline and conclusion.baseline.settings]
    peak = max(
        (
            value
            for trial in trials
            if trial.cell.precision.startswith("fp16")
            and trial.result.outcome.survived
            and trial.spec.settings.to_dict() in launched
            for _, value in trial.result.trends.get("activation", [])
        ),
        default=0.0,
    )
    if peak < FP16_MAX / 4:
        return []
    return [
        f"Activations reach {peak:,.0f}, close to fp16's limit of {FP16_MAX:,.0f}: a long job may "
        "overflow. bf16 has no such limit."
    ]


def _not_tested(
    plan: Plan, facts: Facts, conclusion: Conclusion, region: list[RegionEntry]
) -> list[str]:
    gaps = []
    baseline = conclusion.baseline
    tallies = [conclusion.confirmation, *(baseline.fixes if baseline else []), baseline]
    reached = next((tally.steps for tally in tallies if tally and tally.runs), plan.trial_steps)
    if reached < plan.job_steps:
        gaps.append(f"Steps {reached + 1:,} to {plan.job_steps:,} of the job.")
    if inferred := sum(not entry.trials and entry.lr_limit is not None for entry in region):
        gaps.append(
            f"{inferred:,} of {len(region):,} cells had no trial of their own: their limits are "
            "inferred from their neighbours."
        )
    if (scan := conclusion.data_scan) and (scan.total is None or scan.forwarded < scan.total):
        read = f"{scan.share:.0%}" if scan.share else f"{scan.scanned:,} samples"
        gaps.append(
            f"The model on every sample: the scan ran it on {scan.forwarded:,}, and read {read} "
            "of the data for bad values."
        )
    precisions = {entry.precision for entry in region}
    if facts.on_cpu:
        if "tf32" in precisions:
            gaps.append("tf32, which needs a GPU.")
        rehearsed = precisions - {"fp32", "tf32"}
        how = (
            " Half precision followed CUDA's rules, but its speed is the CPU's."
            if rehearsed
            else ""
        )
        gaps.append(f"A GPU: this was measured on a CPU.{how}")
    if len(precisions) == 1 and "precision" not in facts.ignored:
        gaps.append(f"Precisions other than {min(precisions)}.")
    return gaps


def _cost(journal: Journal) -> Cost:
    steps = Counter[str](journal.probe_steps)
    for trial in journal.trials:
        steps[Kind.SEARCH if trial.spec.kind.is_search else trial.spec.kind] += trial.result.steps
    return Cost(
        trials=len(journal.trials),
        steps=steps.total(),
        search_trials=sum(trial.spec.kind.is_search for trial in journal.trials),
        seconds=round(journal.seconds, 1),
        **{f"{kind}_steps": steps[kind] for kind in Kind if kind is not Kind.SCOUT},
    )


def _row(trial: Trial, evidence: Evidence) -> TrialRow:
    spec, result, judged = trial.spec, trial.result, evidence.judgements[trial]
    cell, losses = spec.settings.cell, result.losses
    return TrialRow(
        number=trial.number,
        kind=spec.kind,
        lr=spec.settings.lr,
        **dict[str, Any](vars(cell), params=dict(cell.params)),
        seed=spec.seed,
        outcome=judged.outcome,
        steps=result.steps,
        planned_steps=spec.steps,
        phase=result.phase,
        first_loss=losses[0] if losses else None,
        final_loss=judged.final_loss,
        skipped_updates=result.skipped_updates,
        seconds=round(result.seconds, 3),
        step_seconds=result.step_seconds,
        peak_memory_mb=result.peak_memory_mb,
        device=result.device,
        detail=judged.detail,
        losses=losses,
        failed_on_map=evidence.labels.get(trial),
    )
