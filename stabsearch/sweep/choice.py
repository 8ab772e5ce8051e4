"""Choose a cell: begin with the most promising, and compare each axis's values on one seed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stabsearch.config.lengths import MOST_RIVALS, TRIAL_PAST_WARMUP
from stabsearch.core.settings import PARAM_PREFIX, PRECISIONS, Cell
from stabsearch.core.summary import Choice
from stabsearch.core.trial import Kind, Trial
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.quality import Quality
from stabsearch.mapping.growth import dangerous_growth
from stabsearch.sweep.confirm import is_stable, price_of_confirmation
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.race import expected_best, race_length, shortest_race, spec_at
from stabsearch.sweep.shortlist import by_promise
from stabsearch.sweep.verdict import failures_of


def first_cell(sweep: Sweep, cells: Sequence[Cell]) -> Cell | None:
    """The most promising that passes its audit. It has the longest warmup, which is nearly free."""
    lr = sweep.plan.rates.nearest(sweep.evidence.usual_lr / 8)
    while sweep.evidence.survivors and (usable := _usable(sweep, cells)):
        # An earlier command's race is carried on.
        confirmed = {t.cell for t in sweep.evidence.survivors if t.spec.kind is Kind.CONFIRM}
        best = by_promise(sweep.evidence, [c for c in usable if c in confirmed] or usable)[0]
        twins = [cell for cell in usable if _differing_axes(sweep, cell, best) <= {"warmup_steps"}]
        cell = max(twins, key=lambda each: each.warmup_steps)
        if sweep.triage.audit(cell.at(lr)):
            return cell
    return None


def plan_comparison(sweep: Sweep, cell: Cell, cells: Sequence[Cell]) -> tuple[list[Cell], int]:
    """The cells to set beside this one, and the length of the runs.

    Length beats number, so rivals are dropped while the runs would be under half of their best.
    """
    plan = sweep.plan
    prices = sweep.budget.prices
    own_runs = PLANNING.race_runs
    if plan.baseline and not failures_of(sweep.evidence, plan.baseline):
        own_runs += 0.5 if plan.check else 1.0  # in a check, its run may be one of the race's
    if plan.scale:  # the other sizes have races of their own
        own_runs *= len(plan.scale.sizes) / PLANNING.small_sizes_share
    alone = race_length(sweep, cell, own_runs)
    rivals = _rivals(sweep, cell, _usable(sweep, cells), alone)
    while rivals:
        costs = [prices.of_step(each) * plan.steps_of_job(each) for each in [cell, *rivals]]
        runs = sum(costs[1:]) / costs[0]
        steps = race_length(sweep, cell, own_runs + runs)
        if steps >= min(alone, max(alone / 2, PLANNING.worthwhile_length * shortest_race(sweep))):
            return rivals, steps
        rivals.pop()
    return [], alone


def compare_cells(
    sweep: Sweep, cell: Cell, rivals: Sequence[Cell], steps: int
) -> tuple[Cell, list[Choice]]:
    """The cell with each axis's best value, and the ground for each of those."""
    trials = _run(sweep, cell, rivals, steps) if sweep.evidence.shows_learning else []
    chosen = cell
    choices = []
    for axis, values in _swept_axes(sweep).items():
        group = [t for t in trials if _differing_axes(sweep, t.cell, cell) <= {axis}]
        choice = _choose(sweep, axis, group) or _uncompared(sweep, axis, cell, values)
        changed = _moved(sweep, chosen, axis, choice.value)
        if changed == chosen or _is_usable_too(sweep, changed):
            chosen = changed
        else:  # each of two changes is better, and they do not go together
            choice = Choice(axis=axis, value=_value(sweep, chosen, axis), basis="not_compared")
        choices.append(choice)
    for choice in choices:  # a percentage of the job has other steps at another batch size
        choice.value = chosen.axes().get(choice.axis)
    return chosen, choices


def _run(sweep: Sweep, cell: Cell, rivals: Sequence[Cell], steps: int) -> list[Trial]:
    """Each at the rate that should suit it. Without the first, there is nothing to compare with."""
    if not rivals or sweep.evidence.diagnosed_in(cell):
        return []
    sweep.meter.begin("Comparing settings", steps * (1 + len(rivals)))
    job_steps = sweep.plan.steps_of_job
    share = steps / job_steps(cell)
    log_rate = expected_best(sweep, cell, steps) - PLANNING.comparison_depth
    specs = [
        spec_at(sweep, each, log_rate + _shift(sweep, cell, each), round(share * job_steps(each)))
        for each in [cell, *rivals]
    ]
    # Each runs for the same share of its job, and is evaluated on the same batches.
    specs = [replace(spec, validation=specs[0].validation) for spec in specs]
    while specs and not sweep.budget.affords(specs):
        specs.pop()
    trials = sweep.runner.run(specs) if len(specs) > 1 else []
    sweep.look_into_suspects()
    return trials


def _shift(sweep: Sweep, cell: Cell, rival: Cell) -> float:
    """Limits that are alike differ mostly by their noise, which would spoil the comparison."""
    shift = sweep.evidence.limit(rival)[0] - sweep.evidence.limit(cell)[0]
    is_clear = abs(shift) > PLANNING.unlike_limits or rival.batch_size != cell.batch_size
    return shift if is_clear else 0.0


def _choose(sweep: Sweep, axis: str, group: list[Trial]) -> Choice | None:
    """`group` are the runs that differ on that axis alone, the first choice's first."""
    judged = sweep.evidence.judgements
    group = [trial for trial in group if judged[trial].is_evidence]
    usable = [trial for trial in group if _usable(sweep, [trial.cell])]
    quality = Quality(judged, usable)
    stable = [trial for trial in usable if is_stable(sweep, trial)]
    if len(group) < 2 or not stable:
        return None
    equals = sorted(quality.equals_of_best(stable), key=quality.of, reverse=True) or stable
    if axis == "warmup_steps":
        # A run shorter than the job undervalues a warmup, so only a clear loss counts.
        if group[0].spec.steps < group[0].spec.job_steps:
            equals = [t for t in stable if not judged[equals[0]].outdoes(judged[t])]
        winner = max(equals, key=lambda trial: trial.cell.warmup_steps)
    elif axis in ("precision", "batch_size") or axis.startswith(PARAM_PREFIX):
        winner = _quickest(sorted(equals, key=lambda t: PRECISIONS.index(t.cell.precision)))
    else:
        winner = equals[0]
    tied = [_value(sweep, trial.cell, axis) for trial in equals if trial is not winner]
    beat = [_value(sweep, trial.cell, axis) for trial in group if trial not in equals]
    basis: Any = "tie" if tied else "better"
    return Choice(
        axis=axis, value=_value(sweep, winner.cell, axis), basis=basis, beat=beat, tied=tied
    )


def _uncompared(sweep: Sweep, axis: str, cell: Cell, values: list[Any]) -> Choice:
    """It is better all the same where no rate works with any other value."""
    own = _value(sweep, cell, axis)
    others = [value for value in values if value != own]
    exclusions = [sweep.evidence.exclusion_of(_moved(sweep, cell, axis, value)) for value in others]
    if all(each and each.state != "untested" for each in exclusions):
        return Choice(axis=axis, value=own, basis="better", beat=others)
    return Choice(axis=axis, value=own, basis="not_compared")


def _quickest(equals: Sequence[Trial]) -> Trial:
    """The first whose steps are not clearly slower than another's."""
    seconds = {trial: trial.result.step_seconds or 0.0 for trial in equals}
    return next(t for t in equals if seconds[t] <= JUDGING.faster_ratio * min(seconds.values()))


def _rivals(sweep: Sweep, cell: Cell, usable: Sequence[Cell], steps: int) -> list[Cell]:
    """Cells that differ from it on one axis: the most promising of each axis first."""
    variants = [each for each in usable if len(_differing_axes(sweep, each, cell)) == 1]
    ranked = by_promise(sweep.evidence, variants) if variants else []
    by_axis = {
        axis: [each for each in ranked if axis in _differing_axes(sweep, each, cell)][:MOST_RIVALS]
        for axis in _swept_axes(sweep)
    }
    # Runs that are mostly warmup would only show that a shorter one is over sooner.
    shows_warmup = steps >= min(
        sweep.plan.steps_of_job(cell), TRIAL_PAST_WARMUP * cell.warmup_steps
    )
    warmups = by_axis.pop("warmup_steps", [])[:1] if shows_warmup else []
    by_axis.pop("warmup_steps", None)
    rounds = itertools.zip_longest(*by_axis.values())
    return [*(rival for each in rounds for rival in each if rival), *warmups]


def _usable(sweep: Sweep, cells: Sequence[Cell]) -> list[Cell]:
    """Of the largest small size, not ruled out, and with a job whose share pays for the sweep."""
    plan = sweep.plan
    evidence = sweep.evidence
    usable = [
        cell
        for cell in cells
        if cell == plan.small_cells(cell)[-1] and not evidence.exclusion_of(cell)
    ]
    if plan.scale:
        usable = [cell for cell in usable if not _will_overflow(sweep, cell)] or usable
    if plan.job_samples or not plan.budget_share:
        return usable
    by_cost = {sweep.budget.prices.of_job_step(cell): cell for cell in usable}
    payable = {cost for cost, cell in by_cost.items() if _can_pay_for(sweep, cell)}
    payable = payable or {sweep.budget.prices.of_job_step(sweep.budget.job or plan.cells[0])}
    return [cell for cell in usable if sweep.budget.prices.of_job_step(cell) >= min(payable)]


def _can_pay_for(sweep: Sweep, cell: Cell) -> bool:
    """Whether a share of that cell's own job pays for the sweep so far, and leaves a race."""
    left = sweep.budget.total(cell) - sweep.budget.spent
    return left >= PLANNING.race_runs * price_of_confirmation(sweep, cell)


def _is_usable_too(sweep: Sweep, cell: Cell) -> bool:
    lr = sweep.plan.rates.nearest(sweep.evidence.usual_lr / 8)
    return not sweep.evidence.exclusion_of(cell) and sweep.triage.audit(cell.at(lr))


def _will_overflow(sweep: Sweep, cell: Cell) -> bool:
    """Whether its activations, measured at each small size, would be too large at the target."""
    if not cell.precision.startswith("fp16"):
        return False
    smalls = sweep.plan.small_cells(cell)
    steps = sweep.plan.trial_steps
    measured = {trial.cell for trial in sweep.evidence.trials if trial.result.trends}
    specs = [
        spec_at(sweep, each, math.log2(sweep.evidence.usual_lr / 8), steps)
        for each in smalls
        if each not in measured
    ]
    sweep.run_affordable(specs)
    return any(each.quantity == "activation" for each in dangerous_growth(sweep.evidence, cell))


def _swept_axes(sweep: Sweep) -> dict[str, list[Any]]:
    plan = sweep.plan
    size = plan.scale.axis if plan.scale else None
    return {
        name: values for name, values in plan.mapped_axes.items() if values[1:] and name != size
    }


def _value(sweep: Sweep, cell: Cell, axis: str) -> Any:
    return sweep.plan.values_of(cell).get(axis)


def _moved(sweep: Sweep, cell: Cell, axis: str, value: Any) -> Cell:
    return sweep.plan.cell_at(sweep.plan.values_of(cell) | {axis: value})


def _differing_axes(sweep: Sweep, one: Cell, other: Cell) -> set[str]:
    values_of = sweep.plan.values_of
    return {axis for axis, _ in values_of(one).items() ^ values_of(other).items()}
