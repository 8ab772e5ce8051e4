"""Pick a cell's rate, and run it on fresh seeds until one is a go."""

import math
from collections.abc import Callable

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Cell, Settings, format_rate
from stabsearch.core.summary import BaselineVerdict, Conclusion
from stabsearch.core.trial import Kind, Trial
from stabsearch.mapping.forecast import forecast_of
from stabsearch.mapping.outlook import Outlook
from stabsearch.sweep.confirm import confirm, price_of_confirmation
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.price import say_budget_is_too_small, share_that_would_do
from stabsearch.sweep.race import raced, shortest_race
from stabsearch.sweep.target import why_target_cannot_run
from stabsearch.sweep.unjudged import why_we_cannot_tell
from stabsearch.sweep.verdict import verdict_on


def recommend(sweep: Sweep, cell: Cell, conclusion: Conclusion, *, has_fallback: bool) -> None:
    """A cell gets only some of the attempts while a safer one waits: the rate may be innocent."""
    outlook = Outlook(sweep.evidence, cell)
    conclusion.forecast = forecast_of(outlook, None)
    if reason := why_target_cannot_run(sweep, cell) or why_not_to_try(sweep):
        conclusion.reason = reason
        may_be_slow = not (sweep.evidence.shows_learning or sweep.evidence.loss_says_nothing)
        if sweep.plan.budget_share and may_be_slow:
            longer = PLANNING.longer * sweep.plan.budget_share
            conclusion.needed_share = max(longer, share_that_would_do(sweep.plan))
        return
    if _is_too_short(sweep, outlook):
        say_budget_is_too_small(conclusion, sweep.plan)
        return
    sweep.meter.begin("Confirming", sweep.plan.confirm_count(cell) * sweep.plan.confirm_steps)
    attempts = PLANNING.most_attempts // 2 if has_fallback else PLANNING.most_attempts
    sweep.budget.extend(price_of_confirmation(sweep, cell))
    picks: list[Settings] = []

    def run(pick: Settings) -> list[Trial]:
        picks.append(pick)
        if len(picks) == 2:  # one more run costs far less than a sweep with no answer
            sweep.budget.guarantee(price_of_confirmation(sweep, cell))
        return confirm(sweep, pick, Kind.CONFIRM)

    try:
        verdict = find_rate(sweep, cell, run, attempts)
    except OutOfBudget:
        say_budget_is_too_small(conclusion, sweep.plan)
        return
    if verdict is None and not outlook.limits.is_bounded:
        conclusion.reason = (
            "No run failed, but space.lr allows none high enough to show a margin for the job. "
            "Widen it, or give the rate to `stabsearch check`, which also runs higher ones."
        )
    elif verdict is None:
        conclusion.reason = (
            "No allowed learning rate keeps a margin for the job: that would take lr "
            f"{format_rate(outlook.lr_safe)} or less. Lower the range of space.lr."
        )
    elif verdict.verdict == "go":
        conclusion.recommend(verdict.settings, verdict, verdict.margin, verdict.horizon)
    else:
        conclusion.reason = why_target_cannot_run(sweep, cell) or (
            "No candidate passed its confirmation. The last had lr "
            f"{format_rate(verdict.settings['lr'])}. {verdict.reason}"
        )


def find_rate(
    sweep: Sweep,
    cell: Cell,
    run: Callable[[Settings], list[Trial]],
    attempts: int,
    between: tuple[float, float] = (0.0, math.inf),
) -> BaselineVerdict | None:
    """The verdict on the first pick that is a go, or else on the last. None if there is no pick.

    Args:
        sweep: The sweep.
        cell: The cell to pick a rate for.
        run: Runs a pick, and gives the trials that are to confirm it.
        attempts: The most picks to try.
        between: The lowest and the highest rate that will do.
    """
    (low, high) = between
    verdict = None
    for _ in range(attempts):
        lr = Outlook(sweep.evidence, cell).pick(low, high)
        if lr is None or sweep.evidence.diagnosed_in(cell):
            break
        with sweep.budget.on_top(verdict is not None):
            trials = run(cell.at(lr))
        sweep.look_into_suspects()
        verdict = verdict_on(sweep.evidence, cell.at(lr), trials)
        if verdict.verdict == "go" or (verdict.lost and not verdict.failures):
            break
        if verdict.stalled and not verdict.failures:
            low = lr * PLANNING.back_off
        elif verdict.failures or Outlook(sweep.evidence, cell).accepts(lr):
            high = lr / PLANNING.back_off
    return verdict


def why_not_to_try(sweep: Sweep) -> str | None:
    evidence = sweep.evidence
    plan = sweep.plan
    exclusions = [evidence.exclusion_of(cell) for cell in plan.mapped_cells]
    if all(exclusions) and exclusions[0]:
        return f"Every combination of settings is ruled out: {exclusions[0].reason}."
    if not evidence.survivors:
        return (
            "The budget ended before any trial survived. Raise it, and run the same command again."
        )
    if not plan.confirm_runs:
        return "Confirmation is switched off, so this is the map alone."
    if unjudged := why_we_cannot_tell(evidence, evidence.survivors):
        return unjudged
    if not evidence.shows_learning:
        steps = max(trial.result.steps for trial in evidence.survivors)
        more = "budget.share" if plan.share else "confirm.steps"
        return (
            f"In {steps:,} steps no run was seen to get beyond a constant guess, so nothing is "
            f"recommended. If the job is slow to start, raise {more}."
        )
    return None


def _is_too_short(sweep: Sweep, outlook: Outlook) -> bool:
    """Whether the user's budget has paid for no runs that are long enough to rank the rates."""
    plan = sweep.plan
    if not (plan.budget_share and plan.rates.is_swept):
        return False
    ranked = [point.ranking.steps for point in outlook.best_rates.points]
    return max(ranked or [t.spec.steps for t in raced(sweep)], default=0) < shortest_race(sweep)
