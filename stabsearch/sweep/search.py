"""The search: keep the workers busy with the proposer's trials until the budget is spent."""

import itertools
import math

from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.proposer import Proposer
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING


def search(
    sweep: Sweep,
    *,
    steps_after: int = 0,
    about: int | None = None,
    most: float = math.inf,
    first_lr: float | None = None,
    share: float = math.inf,
) -> None:
    """It runs `about` so many trials, or else as many as the budget or a sharp map takes.

    `most` is a strict cap on them, `share` one on their part of `budget.share`, and `steps_after`
    a forecast of the later stages.
    """
    plan, runner = sweep.plan, sweep.runner
    spends_all, cells = plan.has_budget and not about, len(sweep.evidence.space.targets)
    if plan.scale and not spends_all:  # their limits are extrapolated, so rough ones will do
        about = about or SEARCH.usual_trials(cells) // 2
    usual = math.inf if spends_all else about or SEARCH.usual_trials(cells)
    enough, most = about or 2 * usual, min(most, plan.budget_trials or math.inf)
    time_share = SEARCH.time_share if plan.confirm_runs else SEARCH.time_share_alone
    max_seconds = time_share * (plan.budget_seconds or math.inf)
    proposer, examined = Proposer(sweep.evidence, first_lr), None
    while True:
        paid = [trial.result.steps for trial in sweep.evidence.trials if trial.spec.kind.is_search]
        count = len(paid) + len(pending := runner.pending)
        steps_left = (plan.budget_steps or math.inf) - sum(paid)
        forecast = min(steps_left, ((plan.budget_trials or usual) - len(paid)) * plan.trial_steps)
        sweep.meter.begin("Searching", int(max(0, forecast)) + steps_after)
        proposer = proposer.updated(sweep.evidence)
        if proposer is not examined and sweep.triage.suspect((examined := proposer).evidence):
            while runner.pending:
                runner.wait()
            sweep.triage.look_into_suspects()
            proposer = Proposer(sweep.evidence, first_lr)  # some cells may have been excluded
            continue
        sharp = not spends_all and len(paid) >= min(SEARCH.min_trials, most) and proposer.is_sharp
        spent = count >= min(most, enough * (SEARCH.ladder_allowance if proposer.climbing else 1))
        spent |= _has_spent(sweep, share * (PLANNING.ladder_allowance if proposer.climbing else 1))
        late = sweep.meter.seconds > max_seconds and count >= SEARCH.trials_when_late
        settings = None
        if runner.has_room and not (sharp or spent or late):
            # A running trial may last to its end, so all its steps are set aside.
            steps_left -= sum(spec.steps for spec in pending)
            running = [spec.settings for spec in pending]
            settings = proposer.propose(sweep.evidence, running, steps_left)
        spec = settings and _spec(sweep, settings, count, is_rung=proposer.is_rung(settings))
        if spec and sweep.budget.affords([spec, *pending]):
            runner.launch(spec)
        elif pending:
            runner.wait()
        else:
            return


def _has_spent(sweep: Sweep, share: float) -> bool:
    budget, trials = sweep.budget, sweep.evidence.trials
    paid = sum(budget.prices.of_run(t.spec, t.result) for t in trials if t.spec.kind.is_search)
    return paid + budget.price(sweep.runner.pending) >= share * budget.total()


def _spec(sweep: Sweep, settings: Settings, count: int, *, is_rung: bool) -> TrialSpec:
    plan, evidence = sweep.plan, sweep.evidence
    real = evidence.space.is_target(settings.cell) and settings.lr >= plan.rates.bounds[0]
    kind = Kind.SEARCH if real else Kind.SCOUT
    # A script's losses can be compared batch by batch only between runs of one seed.
    rung = plan.trial(settings, kind, 0)
    if plan.command and is_rung and all(trial.spec != rung for trial in evidence.trials):
        return rung
    # After a resume the count can come round again, and a seed must not.
    used = {spec.seed for spec in [*(t.spec for t in evidence.trials), *sweep.runner.pending]}
    specs = (plan.trial(settings, kind, key) for key in itertools.count(count))
    return next(spec for spec in specs if spec.seed not in used)
