"""Build the one summary from a journal. Trials are judged afresh from their stored curves."""

from collections import Counter, defaultdict
from typing import Any

from stabsearch.config.masking import secrets_of_plan
from stabsearch.config.plan import Plan
from stabsearch.core.secrets import masked_fields
from stabsearch.core.settings import Cell, Settings, describe
from stabsearch.core.summary import Conclusion, Cost, Summary, TrialRow
from stabsearch.core.trial import Kind, Trial
from stabsearch.judging.rewards import rewards_of
from stabsearch.judging.tally import assess
from stabsearch.mapping.band import add_bands
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.job_map import state_for_job
from stabsearch.mapping.region import region_of
from stabsearch.store.journal import FORMAT, Journal, last_ending
from stabsearch.sweep import coverage, remarks
from stabsearch.sweep.answers import earlier_recommendation, evidence_of
from stabsearch.sweep.budget import Prices
from stabsearch.sweep.unjudged import why_we_cannot_tell


def summarise(journal: Journal) -> Summary:
    summary = _summary_of(journal)
    if journal.format == FORMAT or not journal.plan:  # format 1 stored secrets as they were given
        return summary
    return masked_fields(summary, secrets_of_plan(journal.plan))


def _summary_of(journal: Journal) -> Summary:
    evidence = evidence_of(journal)
    conclusion = journal.conclusion
    space = evidence.space
    trials = evidence.trials
    plan = space.plan
    facts = space.facts
    region = region_of(evidence)
    state_for_job(evidence, region, conclusion)
    # Within a share the runs are a small part of the job, and a short job may overfit after them.
    if not (plan.share or any(map(space.needs_real_length, region))):
        add_bands(evidence, region)
    attempts = defaultdict(list)
    for trial in trials:
        if trial.spec.kind is Kind.CONFIRM:
            attempts[trial.spec.settings, trial.spec.steps].append(trial)
    outcomes = Counter(judged.outcome.value for judged in evidence.judgements.values())
    caveats = [*conclusion.notes, *facts.notes]
    conclusion.notes = caveats + ([] if plan.within else remarks.notes(evidence, conclusion))
    conclusion.warnings += remarks.warnings(evidence, conclusion)
    unswept = facts.ignored if plan.command else []
    earlier = earlier_recommendation(journal, evidence)
    if earlier:
        shown = describe({name: value for name, value in earlier.items() if name not in unswept})
        conclusion.notes.append(f"recommended.yaml keeps this folder's earlier answer: {shown}.")
    where = {"templates": plan.templates, "folder": journal.folder.absolute()}
    launched = earlier or conclusion.recommended or (plan.baseline and plan.baseline.to_dict())
    job_steps = plan.steps_of_job(Settings.from_dict(launched).cell) if launched else plan.job_steps
    summary = Summary(
        **dict(conclusion),
        command="rescue" if plan.within else "check" if plan.check else "run",
        workload=plan.label,
        name=journal.name,
        date=last_ending(journal.study.get_trials(deepcopy=False)),
        launch_style=facts.launch and _with_length(facts.launch, job_steps) | where,
        unswept=unswept,
        own_lr=plan.own.lr if plan.own else None,
        earlier_recommended=earlier,
        by_reward=evidence.loss_says_nothing and any(rewards_of(t.result) for t in trials),
        trial_steps=plan.trial_steps,
        job_steps=job_steps,
        job_samples=plan.job_samples,
        budget_share=plan.budget_share,
        knows_length=_knows_length(journal, plan),
        cannot_tell=bool(why_we_cannot_tell(evidence, evidence.survivors)),
        confirms=bool(plan.confirm_runs),
        caveats=caveats,
        attempts=[
            assess(runs, evidence.judgements, plan.required_runs) for runs in attempts.values()
        ],
        progress_judged=evidence.progress_judged,
        outcomes=dict(outcomes.most_common()),
        environment=facts.environment,
        cost=_cost(journal, plan, conclusion),
        region=list(region.values()),
        trials=[trial_row(trial, evidence) for trial in trials],
    )
    summary.tested_steps = coverage.tested_steps(summary, plan)
    summary.not_tested = coverage.not_tested(summary, plan, facts)
    return summary


def _knows_length(journal: Journal, plan: Plan) -> bool:
    """A script that is passed `{job_steps}` is as long as we say."""
    seen = plan.own or plan.declared
    is_given = not journal.definition or journal.definition.job_steps_given or plan.job_samples
    return bool(is_given or (seen and seen.job_steps) or "job_steps" in plan.placeholders)


def _with_length(launch: dict[str, Any], job_steps: int) -> dict[str, Any]:
    """The preflight may have run another batch size, whose job has other steps."""
    if "values" in launch:
        return launch | {"values": launch["values"] | {"job_steps": job_steps}}
    return launch | {"job_steps": job_steps} if launch.get("job_steps") else launch


def _cost(journal: Journal, plan: Plan, conclusion: Conclusion) -> Cost:
    steps = Counter[str](journal.probe_steps)
    for trial in journal.trials:
        steps[Kind.SEARCH if trial.spec.kind.is_search else trial.spec.kind] += trial.result.steps
    return Cost(
        trials=len(journal.trials),
        steps=steps.total() + journal.spent.steps,
        interrupted_steps=journal.spent.steps,
        search_trials=sum(trial.spec.kind.is_search for trial in journal.trials),
        share_of_job=_share_of_job(journal, plan, conclusion),
        seconds=round(journal.spent.seconds, 1),
        **{f"{kind}_steps": steps[kind] for kind in Kind if kind is not Kind.SCOUT},
    )


def _share_of_job(journal: Journal, plan: Plan, conclusion: Conclusion) -> float:
    """Of the job that was recommended or forecast; failing that, of one of middling cost."""
    prices = Prices(plan.scale)
    for trial in journal.trials:
        prices.learn(trial.spec, trial.result)
    job = prices.middle_cell(plan.mapped_cells)
    if conclusion.recommended:
        job = Settings.from_dict(conclusion.recommended).cell
    elif journal.job_cell:
        job = Cell.from_dict(journal.job_cell)
    step = prices.of_job_step(job)
    # Without a trial that knows its model's size, the probes' cost is in other units.
    has_sizes = plan.command or any(trial.result.parameters for trial in journal.trials)
    probes = (has_sizes and journal.probe_cost) or step * sum(journal.probe_steps.values())
    trials = sum(prices.of_run(trial.spec, trial.result) for trial in journal.trials)
    spent = probes + trials + journal.spent.cost
    starts = (len(journal.trials) + journal.probe_runs) * plan.start_steps
    return float(f"{(spent / step + starts) / (plan.steps_of_job(job) + plan.start_steps):.4g}")


def trial_row(trial: Trial, evidence: Evidence) -> TrialRow:
    spec = trial.spec
    result = trial.result
    judged = evidence.judgements[trial]
    cell = spec.settings.cell
    losses = result.losses
    return TrialRow(
        number=trial.number,
        kind=spec.kind,
        lr=spec.settings.lr,
        **dict[str, Any](vars(cell), params=dict(cell.params), warmup_steps=spec.warmup_steps),
        job_warmup_steps=cell.warmup_steps,
        miniature=spec.miniature,
        held_out_loss=result.held_out_loss,
        seed=spec.seed,
        outcome=judged.outcome,
        steps=result.steps,
        planned_steps=spec.steps,
        phase=result.phase,
        first_loss=losses[0] if losses else None,
        final_loss=judged.run.reading.curve_final if judged.run else None,
        skipped_updates=result.skipped_updates,
        seconds=round(result.seconds, 3),
        step_seconds=result.step_seconds,
        peak_memory_mb=result.peak_memory_mb,
        device=result.device,
        detail=judged.detail,
        crashed=judged.crashed,
        degraded=judged.outdone_by is not None,
        result=result,
        failed_on_map=evidence.labels.get(trial),
    )
