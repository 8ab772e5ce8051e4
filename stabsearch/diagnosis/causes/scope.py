"""Which cells a fault that no learning rate cures excludes."""

from stabsearch.core.settings import PARAM_PREFIX, describe
from stabsearch.diagnosis.case import TINY, Case, Scope

NO_SETTING = "No setting will help."


def scope_of(case: Case, *, params_only: bool = False) -> Scope:
    """The values of the case's cell without which it no longer fails: {} if it fails with any.

    Another batch size may dodge a bad sample by luck, so there only params are tried.
    """
    steps, conditions = 0 if params_only else case.trial.spec.steps, {}
    for axis, own in case.cell.axes().items():
        if params_only and not axis.startswith(PARAM_PREFIX):
            continue
        others = [v for v in case.plan.axes.get(axis, []) if v not in (own, "tf32")]
        others = others if len(others) <= 3 else [others[0], others[-1]]
        results = case.run(*(case.spec(TINY | {axis: value}, steps=steps) for value in others))
        if any(result.outcome.survived for result in results):
            conditions[axis] = own
    return conditions


def scope_text(scope: Scope) -> str:
    return f"It happens with {describe(scope)}, at any learning rate." if scope else NO_SETTING
