"""The short runs: a scan of the data, the first steps of many seeds, and the map's trials."""

import itertools
import math
from dataclasses import replace

from stabsearch.config.plan import Plan, safest
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import Settings, describe
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, Outcome, TrialSpec
from stabsearch.judging.signs import never_had_a_gradient
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.proposer import Proposer
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING


def scan_data(sweep: Sweep, conclusion: Conclusion) -> None:
    with sweep.budget.on_top(sweep.plan.scan_forward):
        scan = sweep.triage.scan()
    conclusion.data_scan = scan.coverage
    if any(each.rules_out == {} for each in scan.diagnoses) and not sweep.plan.check:
        search(sweep, most=SEARCH.trials_to_meet_a_fault)
    sweep.history.exclude(scan.diagnoses)


def screen_seeds(sweep: Sweep) -> None:
    """A budget pays for few long runs, so a fault that follows the seed is sought in short ones.

    A seed that starts badly is then run as a trial, and diagnosed like any other.
    """
    plan = sweep.plan
    evidence = sweep.evidence
    cells = [cell for cell in evidence.space.targets if not evidence.exclusion_of(cell)]
    if not (plan.share and cells) or plan.command:
        return
    precision = safest([cell.precision for cell in cells])
    cell = next(each for each in cells if each.precision == precision)
    settings = cell.at(plan.rates.nearest(2**evidence.space.centre / SEARCH.ladder_factor**2))
    allowed = PLANNING.screening_share * sweep.budget.total() / sweep.budget.prices.of_step(cell)
    seeds = min(PLANNING.screened_seeds, int(allowed / PLANNING.screening_steps))
    specs = [plan.spec(settings, Kind.SEEDS, PLANNING.screening_steps, n) for n in range(seeds)]
    sweep.meter.begin("Trying seeds")
    for spec, result in zip(specs, sweep.probe(specs), strict=True):
        if result.failed or never_had_a_gradient(result):
            sweep.run_affordable([replace(plan.trial(settings, Kind.SEARCH), seed=spec.seed)])
            sweep.look_into_suspects()
            return


def draw_map(sweep: Sweep) -> None:
    """A check needs its one limit only roughly, and starts from the user's rate."""
    plan = sweep.plan
    share = search_share(plan) if plan.share else math.inf
    if plan.check and plan.baseline:
        first_lr = None if plan.share else plan.baseline.lr
        search(sweep, about=SEARCH.check_trials, first_lr=first_lr, share=share)
    else:
        search(sweep, share=share)
    _refuse_if_nothing_ran(sweep.evidence)


def search_share(plan: Plan) -> float:
    return PLANNING.search_share if len(plan.mapped_cells) == 1 else PLANNING.wide_search_share


def search(
    sweep: Sweep,
    *,
    about: int | None = None,
    most: float = math.inf,
    first_lr: float | None = None,
    share: float = math.inf,
) -> None:
    """It runs `about` so many trials, or else as many as the budget or a sharp map takes.

    `most` is a strict cap on them, `share` one on their part of the whole budget.
    """
    plan = sweep.plan
    runner = sweep.runner
    spends_all = plan.has_budget and not about
    cells = len(sweep.evidence.space.targets)
    if plan.scale and not spends_all:  # their limits are extrapolated, so rough ones will do
        about = about or SEARCH.usual_trials(cells) // 2
    usual = math.inf if spends_all else about or SEARCH.usual_trials(cells)
    enough = about or 2 * usual
    most = min(most, plan.budget_trials or math.inf)
    time_share = SEARCH.time_share if plan.confirm_runs else SEARCH.time_share_alone
    max_seconds = time_share * sweep.meter.time_limit
    steps_after = _expected_steps_after(plan)
    proposer = Proposer(sweep.evidence, first_lr)
    examined = None
    while True:
        paid = [trial.result.steps for trial in sweep.evidence.trials if trial.spec.kind.is_search]
        pending = runner.pending
        count = len(paid) + len(pending)
        steps_left = (plan.budget_steps or math.inf) - sum(paid)
        forecast = min(steps_left, ((plan.budget_trials or usual) - len(paid)) * plan.trial_steps)
        sweep.meter.begin("Searching", int(max(0, forecast)) + steps_after)
        proposer = proposer.updated(sweep.evidence)
        if proposer is not examined and sweep.triage.suspect((examined := proposer).evidence):
            while runner.pending:
                runner.wait()
            sweep.look_into_suspects()
            proposer = Proposer(sweep.evidence, first_lr)  # some cells may have been excluded
            continue
        sharp = not spends_all and len(paid) >= min(SEARCH.min_trials, most) and proposer.is_sharp
        spent = count >= min(most, enough * (SEARCH.ladder_allowance if proposer.climbing else 1))
        spent |= _has_spent(sweep, share * (PLANNING.ladder_allowance if proposer.climbing else 1))
        late = sweep.meter.seconds > max_seconds and count >= SEARCH.trials_when_late
        if plan.budget_seconds and not pending:
            late = bool(sweep.decide("whether the search's time is up", late))
        settings = None
        if runner.has_room and not (sharp or spent or late):
            # A running trial may last to its end, so all its steps are set aside.
            steps_left -= sum(spec.steps for spec in pending)
            running = [spec.settings for spec in pending]
            settings = proposer.propose(sweep.evidence, running, steps_left)
        spec = settings and _spec(
            sweep, settings, count, is_on_the_ladder=proposer.is_on_the_ladder(settings)
        )
        if spec and sweep.budget.affords([spec, *pending]):
            runner.launch(spec)
        elif pending:
            runner.wait()
        else:
            return


def _expected_steps_after(plan: Plan) -> int:
    """A forecast for the progress bar."""
    if plan.share:
        return round((1 - search_share(plan)) * plan.share * plan.job_steps)
    if not plan.confirm_runs:
        return 0
    return (plan.confirm_runs + PLANNING.most_race_runs) * plan.confirm_steps


def _refuse_if_nothing_ran(evidence: Evidence) -> None:
    errors = [
        t for t in evidence.trials if t.result.outcome is Outcome.ERROR and not t.result.crashed
    ]
    if errors and not (evidence.survivors or evidence.diagnosed):
        gentlest = min(errors, key=lambda trial: trial.lr)
        raise StabsearchError(
            f"No trial ran to its end. With {describe(gentlest.spec.settings.to_dict())}:\n"
            f"{gentlest.result.detail}"
        )


def _has_spent(sweep: Sweep, share: float) -> bool:
    budget = sweep.budget
    trials = sweep.evidence.trials
    paid = sum(budget.prices.of_run(t.spec, t.result) for t in trials if t.spec.kind.is_search)
    return paid + budget.price(sweep.runner.pending) >= share * budget.total()


def _spec(sweep: Sweep, settings: Settings, count: int, *, is_on_the_ladder: bool) -> TrialSpec:
    plan = sweep.plan
    evidence = sweep.evidence
    kind = Kind.SEARCH if settings.lr >= plan.rates.bounds[0] else Kind.SCOUT
    # A script's losses can be compared batch by batch only between runs of one seed.
    on_first_seed = plan.trial(settings, kind, 0)
    if (
        plan.command
        and is_on_the_ladder
        and all(trial.spec != on_first_seed for trial in evidence.trials)
    ):
        return on_first_seed
    # After a resume the count can come round again, and a seed must not.
    used = {spec.seed for spec in [*(t.spec for t in evidence.trials), *sweep.runner.pending]}
    specs = (plan.trial(settings, kind, key) for key in itertools.count(count))
    return next(spec for spec in specs if spec.seed not in used)
