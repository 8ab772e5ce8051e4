"""Race learning rates on one seed, in runs as long as the budget allows, to find the best."""

import math

from stabsearch.config.lengths import SHORTEST_TRIAL, rounded
from stabsearch.core.settings import Cell, Settings
from stabsearch.core.trial import Kind, Outcome, Trial, TrialSpec
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import FORECAST
from stabsearch.sweep.budget import ABLATION_STEPS, most_steps
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.target import why_target_cannot_run
from stabsearch.sweep.unjudged import lacks_a_measure


def race_spec(sweep: Sweep, settings: Settings, steps: int) -> TrialSpec:
    """All of these share a seed, so that they differ by their settings alone."""
    return sweep.plan.run(settings, Kind.LONGER, steps, "race")


def spec_at(sweep: Sweep, cell: Cell, log_rate: float, steps: int) -> TrialSpec:
    lr = sweep.plan.rates.nearest(float(f"{2**log_rate:.2g}"))
    return race_spec(sweep, cell.at(lr), steps)


def expected_best(sweep: Sweep, cell: Cell, steps: int) -> float:
    """The log rate at which a run of that length should end lowest."""
    return Outlook(sweep.evidence, cell).best_rates.of_run(race_spec(sweep, cell.at(1.0), steps))


def raced(sweep: Sweep, cell: Cell | None = None) -> list[Trial]:
    """The runs of the races so far: in one cell, or in all."""
    seed = race_spec(sweep, sweep.plan.cells[0].at(1.0), 1).seed
    return [t for t in sweep.evidence.trials if t.spec.seed == seed and cell in (None, t.cell)]


def longest_race(sweep: Sweep, cell: Cell) -> int:
    """The length of the cell's longest race so far, or 0."""
    return max((trial.spec.steps for trial in raced(sweep, cell)), default=0)


def race_length(sweep: Sweep, cell: Cell, runs: float = PLANNING.race_runs) -> int:
    """The longest at which that many runs can be paid for, or else what the config sets."""
    plan = sweep.plan
    if not plan.share:
        if not plan.confirm_runs:
            return max(plan.trial_steps, plan.past_warmup(cell))
        may_overfit = sweep.evidence.space.needs_real_length(cell)
        return max(plan.confirm_length(cell), plan.steps_of_job(cell) if may_overfit else 0)
    steps = affordable_length(sweep, cell, runs)
    earlier = longest_race(sweep, cell)
    lacking = PLANNING.fewest_race_runs - sum(t.spec.steps == earlier for t in raced(sweep, cell))
    can_finish = lacking <= 0 or affordable_length(sweep, cell, lacking) >= earlier
    return earlier if can_finish and steps <= PLANNING.worthwhile_length * earlier else steps


def affordable_length(sweep: Sweep, cell: Cell, runs: float) -> int:
    """Of each of that many runs, with its evaluation, in the steps and the time that are left."""
    plan = sweep.plan
    left = sweep.budget.steps_left(cell)
    if plan.budget_seconds and sweep.facts.step_seconds:
        seconds = sweep.meter.time_limit - sweep.meter.seconds
        seconds -= (runs + 1) * sweep.facts.startup_seconds
        in_time = int(seconds / sweep.facts.step_seconds * runs / (runs + 2))
        left = min(left, sweep.decide(f"steps for {runs:g} runs", in_time))
    each = left / runs
    steps = max(1, int(min(each, plan.steps_of_job(cell))))
    on_top = most_steps(race_spec(sweep, cell.at(1.0), steps)) - steps
    steps = (
        plan.steps_of_job(cell)
        if each - on_top >= plan.steps_of_job(cell)
        else rounded(each - on_top)
    )
    return max(steps, plan.shortest_run, min(plan.trial_steps, SHORTEST_TRIAL))


def length_that_learns(sweep: Sweep, cell: Cell, steps: int, rivals: int) -> int:
    """Lengthen the runs until one gets beyond a constant guess. If none does, find out why."""
    plan = sweep.plan
    budget = sweep.budget
    if sweep.evidence.shows_learning or not _can_race(sweep, cell):
        sweep.look_into_learning()
        return steps
    sweep.meter.begin("Waiting for it to learn")
    usual = expected_best(sweep, cell, steps)
    first_steps = steps
    higher = usual + PLANNING.start_gap

    def learns(log_rate: float) -> bool:
        sweep.run_affordable([spec_at(sweep, cell, log_rate, steps)])
        sweep.look_into_suspects()
        return sweep.evidence.shows_learning or not _can_race(sweep, cell)

    def learns_higher() -> bool:
        return not _is_too_high(sweep, cell, 2**higher) and learns(higher)

    is_over = learns(usual) or learns(usual - PLANNING.start_gap)
    # If it never learns, the longest run and two shorter ones are replayed to find out why.
    replays = 3 * (plan.confirm_length(cell) + ABLATION_STEPS) * budget.prices.of_step(cell)
    with budget.on_top(), budget.keeping(replays if plan.steps_on_top else 0.0):
        is_over = is_over or learns_higher()
    with budget.on_top(), budget.keeping(replays):
        while not is_over and plan.share and steps < plan.steps_of_job(cell):
            longer = min(PLANNING.longer * steps, affordable_length(sweep, cell, 2))
            if longer < min(plan.steps_of_job(cell), PLANNING.worthwhile_length * steps):
                break
            usual = usual - math.log2(longer / steps) / 2
            steps = longer
            is_over = learns(usual) or learns_higher()
    if steps > first_steps and sweep.evidence.shows_learning:
        one_run = budget.price([spec_at(sweep, cell, 0.0, steps)])
        budget.extend((PLANNING.race_runs + rivals) * one_run)
    sweep.look_into_learning()
    return steps


def _is_too_high(sweep: Sweep, cell: Cell, lr: float) -> bool:
    """Whether a rate like it broke or was clearly outdone. A collapse may be a plateau's noise."""
    evidence = sweep.evidence
    own = {t: judged for t, judged in evidence.judgements.items() if t.cell == cell}
    return any(
        (judged.failed and judged.outcome is not Outcome.COLLAPSED) or judged.outdone_by
        for trial, judged in own.items()
        if trial.lr <= FORECAST.least_ratio * lr
    )


def race_for_job(sweep: Sweep, cell: Cell) -> None:
    """With `scale`: at each small size, from the smallest, and then at the target if it can be."""
    plan = sweep.plan
    budget = sweep.budget
    job = sweep.plan.job_cell(cell)
    if not plan.scale:
        race(sweep, cell)
        return
    runs_target = not why_target_cannot_run(sweep, job)
    cells = list(filter(sweep.evidence.is_modelled, plan.small_cells(cell)))
    with budget.keeping((1 - PLANNING.small_sizes_share) * max(0.0, budget.left) * runs_target):
        for position, small in enumerate(cells):
            # Equal costs would leave the largest size, which tells most, with the shortest runs.
            weights = [math.sqrt(budget.prices.of_step(each)) for each in cells[position:]]
            with budget.keeping(max(0.0, budget.left) * (1 - weights[0] / sum(weights))):
                race(sweep, small)
    gentle = job.at(plan.rates.nearest(sweep.evidence.usual_lr / 64))
    is_long_enough = race_length(sweep, job) >= max(shortest_race(sweep), learning_length(sweep))
    if runs_target and sweep.triage.audit(gentle) and is_long_enough:
        race(sweep, job)


def race(sweep: Sweep, cell: Cell) -> None:
    """Add rates until the best has a worse one on each side, or the budget ends."""
    if not (sweep.evidence.shows_learning and _can_race(sweep, cell)):
        return
    steps = race_length(sweep, cell)
    sweep.meter.begin("Racing learning rates", math.ceil(PLANNING.race_runs) * steps)
    while _can_race(sweep, cell):
        runs = [trial for trial in raced(sweep, cell) if trial.spec.steps == steps]
        if len(runs) >= PLANNING.most_race_runs:
            return
        if not sweep.run_affordable(_next_runs(sweep, cell, steps, runs)):
            return
        sweep.look_into_suspects()


def learning_length(sweep: Sweep) -> int:
    """The shortest run that was seen to learn, where trials are too short to."""
    shortest = min((trial.spec.steps for trial in sweep.evidence.beyond_a_guess), default=0)
    return shortest if shortest > sweep.plan.trial_steps else 0


def shortest_race(sweep: Sweep) -> float:
    return min(PLANNING.shortest_race, PLANNING.shortest_race_share * sweep.plan.job_steps)


def _can_race(sweep: Sweep, cell: Cell) -> bool:
    evidence = sweep.evidence
    is_open = not evidence.diagnosed_in(cell) and sweep.facts.can_test(cell.precision)
    is_open = is_open and not lacks_a_measure(evidence)
    return is_open and bool(evidence.survivors) and "lr" not in sweep.facts.ignored


def _next_runs(sweep: Sweep, cell: Cell, steps: int, runs: list[Trial]) -> list[TrialSpec]:
    gap = PLANNING.rate_gap
    judged = sweep.evidence.judgements
    if not all(judged[trial].is_evidence for trial in runs[-1:]):
        return []
    low, high = map(math.log2, sweep.plan.rates.bounds)
    best = min(max(_best_among(sweep, cell, steps), low), high)
    tried = [math.log2(trial.lr) for trial in runs]
    if runs and all(judged[trial].failed for trial in runs) and best > min(tried) - gap:
        return [_beyond(sweep, cell, min(tried), -gap * (1 + len(runs)), steps)]
    near = [log_rate for log_rate in tried if abs(log_rate - best) <= 1.5 * gap]
    if not near:
        return [spec_at(sweep, cell, best + side * gap / 2, steps) for side in (-1, 1)]
    # Nothing lies beyond an end of the user's range.
    below = best - min(near) if min(near) > low else math.inf
    above = max(near) - best if max(near) < high else math.inf
    if min(below, above) >= PLANNING.clearance:
        return []
    edge, side = (min(near), -1) if below < above else (max(near), 1)
    return [_beyond(sweep, cell, edge, side * max(gap, side * (best - edge)), steps)]


def _best_among(sweep: Sweep, cell: Cell, steps: int) -> float:
    """As the runs of that length show it, or else as it is expected."""
    rates = Outlook(sweep.evidence, cell).best_rates
    own = (p for p in rates.points if (p.ranking.lowest.cell, p.ranking.steps) == (cell, steps))
    point = next((each for each in own if each.ranking.lowest.spec.steps == steps), None)
    return point.seen.mean if point else rates.of_run(race_spec(sweep, cell.at(1.0), steps))


def _beyond(sweep: Sweep, cell: Cell, edge: float, octaves: float, steps: int) -> TrialSpec:
    """That far from a rate that has run. Of listed rates it is at least the next one."""
    listed = [math.log2(lr) for lr in sweep.plan.rates.values or ()]
    further = [each for each in listed if (each - edge) * octaves > 0]
    log_rate = min(further, key=lambda each: abs(each - edge - octaves), default=edge + octaves)
    return spec_at(sweep, cell, log_rate, steps)
