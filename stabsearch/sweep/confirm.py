"""Run one setting on fresh seeds. They follow from it, so asking again cannot draw luckier ones."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from stabsearch.config.lengths import CONFIRMATION_SHARE, rounded
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Cell, Settings
from stabsearch.core.trial import Kind, Outcome, Trial, TrialSpec
from stabsearch.judging.tally import distinct, tally
from stabsearch.mapping.late_breaks import late_break, may_yet_overflow
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.race import learning_length, longest_race


def confirm(sweep: Sweep, settings: Settings, kind: Kind, steps: int = 0) -> list[Trial]:
    """On as many seeds as were planned and can be paid for, until one is not stable.

    A failure with a shortened warmup proves nothing, so the job's own warmup then decides. Nor
    does a run that ends before it could learn, so a longer one does.
    """
    plan = sweep.plan
    cell = settings.cell
    steps = max(steps, confirming_length(sweep, cell))
    if any(t.spec.is_shortened for t in sweep.evidence.failures if t.spec.settings == settings):
        steps = max(steps, plan.past_warmup(cell))
    runs = plan.required_runs if kind is Kind.FIX else plan.confirm_count(cell)
    specs = fresh_seeds(sweep, settings, kind, max(1, runs), steps)
    while len(specs) > max(1, plan.required_runs) and not (
        sweep.budget.affords(specs) and len(specs) * steps <= _steps_in_time(sweep)
    ):
        specs.pop()
    sweep.budget.require(specs)
    trials = run_while_stable(sweep, specs[:2])
    # Each start of a script is dear, and one that ignores its seed has no other run to show.
    if not (plan.command and len(distinct(trials)) < len(trials)):
        trials = run_while_stable(sweep, specs)
    if any(t.spec.is_shortened and t in sweep.evidence.failures for t in trials):
        return _again(sweep, settings, kind, steps) or trials
    longer = min(plan.steps_of_job(cell), PLANNING.longer * telling_length(sweep, cell))
    if plan.share and steps < longer and tally(trials, sweep.evidence.judgements).stalled:
        return _again(sweep, settings, kind, longer) or trials
    if not all(is_stable(sweep, trial) for trial in trials):
        return trials
    return [*trials, *follow_growth(sweep, settings)]


def follow_growth(sweep: Sweep, settings: Settings) -> list[Trial]:
    """Run further while a break may be coming, and the runs so far are too short to tell.

    Gives a run that broke, if one did.
    """
    plan = sweep.plan
    budget = sweep.budget
    own = [trial for trial in sweep.evidence.trials if trial.spec.settings == settings]
    first_steps = max((trial.spec.steps for trial in own), default=0)
    for _ in range(PLANNING.most_attempts):
        if not (spec := _run_to_follow(sweep, settings, first_steps)):
            break
        steps = min(plan.steps_of_job(settings.cell), PLANNING.longer * spec.steps)
        longer = replace(plan.run(settings, Kind.LONGER, steps), seed=spec.seed)
        sweep.meter.begin("Following what grows", steps)
        with budget.on_top(), budget.keeping(max(0.0, budget.left / 2) if plan.share else 0.0):
            if not sweep.run_affordable([longer]):
                break
        if broke := [trial for trial in sweep.evidence.failures if trial.spec == longer]:
            return broke
    return []


def _run_to_follow(sweep: Sweep, settings: Settings, first_steps: int) -> TrialSpec | None:
    """Early growth often ends by itself, so the first runs are never believed alone."""
    evidence = sweep.evidence
    coming = late_break(evidence, settings)
    if coming and coming.earliest_step:
        spec = coming.trial.spec
        is_sure = coming.latest_step and coming.latest_step <= PLANNING.longer * spec.steps
        is_open = sweep.plan.share and coming.is_unusual and not is_sure
        return spec if spec.steps <= first_steps or is_open else None
    own = [trial for trial in evidence.survivors if trial.spec.settings == settings]
    if any(trial.spec.steps > first_steps for trial in own):
        return None
    return next((t.spec for t in own if may_yet_overflow(evidence.space, t)), None)


def _again(sweep: Sweep, settings: Settings, kind: Kind, steps: int) -> list[Trial]:
    with suppress(OutOfBudget), sweep.budget.on_top():
        return confirm(sweep, settings, kind, steps)
    return []


def telling_length(sweep: Sweep, cell: Cell) -> int:
    """That of the cell's race or of a confirmation, whichever is longer."""
    return max(confirming_length(sweep, cell), longest_race(sweep, cell))


def confirming_length(sweep: Sweep, cell: Cell) -> int:
    """The time budget may not reach past the warmup."""
    plan = sweep.plan
    steps = sweep.plan.confirm_length(cell)
    if steps * plan.required_runs > _steps_in_time(sweep) and not plan.fixed_warmup:
        steps = plan.confirm_steps
        if "confirm.steps" not in plan.chosen:
            in_time = rounded(_steps_in_time(sweep) / max(1, plan.required_runs))
            steps = min(steps, max(in_time, plan.trial_steps))
    return max(steps, learning_length(sweep))


def _steps_in_time(sweep: Sweep) -> float:
    """The most that a confirmation may take of a time budget."""
    plan = sweep.plan
    seconds = sweep.facts.step_seconds
    if not (plan.share and plan.budget_seconds and seconds):
        return math.inf
    return CONFIRMATION_SHARE * plan.budget_seconds / seconds


def price_of_confirmation(sweep: Sweep, cell: Cell) -> float:
    """Before its rate is known."""
    plan = sweep.plan
    job = sweep.plan.job_cell(cell)
    runs = plan.confirm_count(job) if plan.runs_job else 0
    steps = confirming_length(sweep, job)
    return sweep.budget.price(fresh_seeds(sweep, job.at(1.0), Kind.CONFIRM, runs, steps))


def fresh_seeds(
    sweep: Sweep, settings: Settings, kind: Kind, runs: int, steps: int
) -> list[TrialSpec]:
    return [sweep.plan.run(settings, kind, steps, settings, steps, n) for n in range(runs)]


def run_while_stable(sweep: Sweep, specs: Sequence[TrialSpec]) -> list[Trial]:
    return sweep.runner.run(specs, until=lambda trial: not is_stable(sweep, trial))


def is_stable(sweep: Sweep, trial: Trial) -> bool:
    return sweep.evidence.judgements[trial].outcome is Outcome.STABLE
