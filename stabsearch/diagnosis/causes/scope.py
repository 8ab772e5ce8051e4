"""Which cells a fault that no learning rate cures excludes."""

from collections.abc import Callable

from stabsearch.config.plan import Plan
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import NAMED_PREFIXES, PARAM_PREFIX, Cell, describe
from stabsearch.core.trial import TrialResult
from stabsearch.diagnosis.case import TINY, Case, Scope

NO_SETTING = "No setting will help."
LARGER_BATCH, BATCH_SEEDS = 4, 3
# How many other values of an axis are tried, to see whether a fault is theirs too.
OTHER_VALUES = 3


def axes_to_blame(
    plan: Plan, suspects: Scope, any_is_sound: Callable[[list[Scope]], bool]
) -> Scope:
    """Keep the suspects without which the fault goes away.

    `any_is_sound` is given the changes to other values of one axis, and tries them.
    """
    scope = {}
    for axis, own in suspects.items():
        others = [value for value in plan.axes.get(axis, []) if value != own]
        if any_is_sound([{axis: value} for value in others[-OTHER_VALUES:]]):
            scope[axis] = own
    return scope


def params_of(cell: Cell) -> Scope:
    return {axis: value for axis, value in cell.axes().items() if axis.startswith(PARAM_PREFIX)}


def _params_and_options_of(cell: Cell) -> Scope:
    return {axis: value for axis, value in cell.axes().items() if axis.startswith(NAMED_PREFIXES)}


def scope_of(case: Case, *, params_only: bool = False, in_the_data: bool = False) -> Scope:
    """The values of the case's cell without which it may not fail: {} if it fails with any.

    Another batch size may dodge a bad sample by luck, so with `params_only` only params and the
    optimizer's options are tried. Cells whose replay was cut off are left to their own trials,
    unless the fault is `in_the_data`, which trials may miss and no option cures.
    """
    steps = 0 if params_only else case.trial.spec.steps
    conditions = dict(case.in_doubt)
    axes = case.cell.axes()
    if params_only:
        axes = params_of(case.cell) if in_the_data else _params_and_options_of(case.cell)
    for axis, own in axes.items():
        others = [v for v in case.plan.axes.get(axis, []) if v not in (own, "tf32")]
        others = others if len(others) <= OTHER_VALUES else [others[0], others[-1]]
        replays = case.judged(*(case.spec(TINY | {axis: value}, steps=steps) for value in others))
        cured = any(judged.outcome.survived for judged, _ in replays)
        untried = any(not judged.is_evidence for judged, _ in replays)
        if cured or (untried and not in_the_data):
            conditions[axis] = own
    return conditions


def scope_where(case: Case, shows: Callable[[TrialResult], bool], **change: float) -> Scope:
    """The params and options of the case's cell without which a run no longer `shows` a fault."""

    def any_is_sound(others: list[Scope]) -> bool:
        results = case.run(*(case.spec(other | change) for other in others))
        return any(result.is_evidence and not shows(result) for result in results)

    return axes_to_blame(case.plan, _params_and_options_of(case.cell), any_is_sound)


def larger_batch_helps(case: Case) -> int | None:
    """A size, listed or not, at which a loss that needs company in its batch no longer fails."""
    if "batch_size" in case.facts.ignored or case.replay.origin.phase != "loss":
        return None
    size = LARGER_BATCH * case.cell.batch_size
    steps = case.plan.confirm_length(case.cell)
    specs = (
        case.spec(TINY | {"batch_size": size}, steps=steps, seed=n) for n in range(BATCH_SEEDS)
    )
    try:
        return size if all(map(case.survives, specs)) else None
    except OutOfBudget:  # the cause stands without its cure
        return None


def scope_text(scope: Scope) -> str:
    return f"It happens with {describe(scope)}, at any learning rate." if scope else NO_SETTING
