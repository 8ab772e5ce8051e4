"""The planner, stage by stage. Each fills in the conclusion, so a sweep that is cut off keeps it.

`run`, `check` and `rescue` differ in their candidates: every cell of the space, the user's own
config, or that config with each cure.
"""

from stabsearch.core.settings import PRECISIONS, Cell, Settings
from stabsearch.core.summary import Conclusion
from stabsearch.sweep.baseline import (
    judge_baseline,
    kept_for_baseline,
    screen_baseline,
    try_baseline,
)
from stabsearch.sweep.choice import compare_cells, first_cell, plan_comparison
from stabsearch.sweep.conclusion import conclude
from stabsearch.sweep.confirm import price_of_confirmation
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.fixes import find_fixes
from stabsearch.sweep.limit_runs import look_for_a_delayed_break, place_limit
from stabsearch.sweep.race import length_that_learns, race_for_job
from stabsearch.sweep.recommend import recommend, why_not_to_try
from stabsearch.sweep.rescue import rescue
from stabsearch.sweep.search import draw_map, scan_data, screen_seeds
from stabsearch.sweep.verdict import LOST_ITS_MARGIN, keeps_margin


def answer(sweep: Sweep, conclusion: Conclusion) -> None:
    plan = sweep.plan
    if plan.within:
        rescue(sweep, conclusion)
        return
    try:
        scan_data(sweep, conclusion)
        screen_seeds(sweep)
        screen_baseline(sweep)
        draw_map(sweep)
        if plan.baseline and plan.check:
            _measure(sweep, plan.small_cells(plan.baseline.cell)[-1], [], conclusion)
        else:
            _measure_and_recommend(sweep, conclusion)
        if plan.baseline:
            conclusion.baseline = judge_baseline(sweep, plan.baseline)
            conclusion.baseline = find_fixes(sweep, plan.baseline, conclusion)
            _renew_recommendation(sweep, conclusion)
        sweep.explain(conclusion.baseline)
    finally:
        conclude(sweep, conclusion)


def _measure_and_recommend(sweep: Sweep, conclusion: Conclusion) -> None:
    """In the most promising cell. If that is ruled out or turned down, in a safer one."""
    cells = sweep.plan.mapped_cells
    if not (sweep.plan.confirm_runs or sweep.plan.scale):
        sweep.look_into_learning()
        cells = []
    conclusion.reason = why_not_to_try(sweep) or conclusion.reason
    while cell := first_cell(sweep, cells):
        cell = _measure(sweep, cell, cells, conclusion)
        safer = [each for each in cells if _safety(each) < _safety(cell)]
        recommend(sweep, sweep.plan.job_cell(cell), conclusion, has_fallback=bool(safer))
        is_ruled_out = sweep.evidence.exclusion_of(cell) is not None
        may_be_the_cell = is_ruled_out or sweep.evidence.shows_learning
        if conclusion.recommended or conclusion.needed_share or not may_be_the_cell:
            return
        cells = cells if is_ruled_out else safer
        sweep.budget.start_again()


def _renew_recommendation(sweep: Sweep, conclusion: Conclusion) -> None:
    """The runs of the user's config and its fixes may have lowered the limit."""
    settings = conclusion.recommended and Settings.from_dict(conclusion.recommended)
    if settings and not keeps_margin(sweep.evidence, settings):
        conclusion.withdraw(LOST_ITS_MARGIN)
        with sweep.budget.on_top():
            recommend(sweep, settings.cell, conclusion, has_fallback=False)


def _measure(sweep: Sweep, cell: Cell, cells: list[Cell], conclusion: Conclusion) -> Cell:
    """Find the best of the cells near this one, and its best rate and limit. Gives that cell."""
    budget = sweep.budget
    plan = sweep.plan
    budget.job = plan.job_cell(cell)
    with budget.keeping(price_of_confirmation(sweep, cell)):
        with budget.keeping(kept_for_baseline(sweep)):
            rivals, steps = plan_comparison(sweep, cell, cells)
        try_baseline(sweep, steps)
        with budget.keeping(kept_for_baseline(sweep)):
            steps = length_that_learns(sweep, cell, steps, len(rivals))
            cell, conclusion.choices = compare_cells(sweep, cell, rivals, steps)
    budget.job = plan.job_cell(cell)
    with budget.keeping(price_of_confirmation(sweep, cell) + kept_for_baseline(sweep)):
        seemed_to_learn = sweep.evidence.shows_learning
        race_for_job(sweep, cell)
        if seemed_to_learn and not sweep.evidence.shows_learning:  # the race showed a plateau
            length_that_learns(sweep, cell, steps, rivals=0)
            race_for_job(sweep, cell)
        checked = plan.baseline if plan.check else None
        place_limit(sweep, plan.job_cell(cell), checked.lr if checked else None)
        look_for_a_delayed_break(sweep, cell)
    return cell


def _safety(cell: Cell) -> int:
    return PRECISIONS.index(cell.precision)
