"""Refuse values under `optimizer` that would have no effect, for a factory or a script."""

from stabsearch.config.plan import Plan
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import OPTIMIZER_PREFIX, nested
from stabsearch.core.worker_reports import OptimizerReport

_COUNTERPARTS = {"beta1": "momentum", "momentum": "beta1"}


def listed_options(plan: Plan) -> dict[str, list[float]]:
    """The values of each option in the space and the baseline. A check's fixes use them all."""
    listed: dict[str, list[float]] = nested(plan.axes).get("optimizer", {})
    for name, value in plan.baseline.cell.optimizer if plan.baseline else ():
        listed[name] = [*listed.get(name, []), value]
    return listed


def refuse_missing_options(plan: Plan, seen: OptimizerReport) -> None:
    """Raise if the config gives an option that no group of any optimizer has."""
    for name, values in listed_options(plan).items():
        if name in seen.options or (name == "weight_decay" and not any(values)):
            continue
        raise StabsearchError(
            f"{OPTIMIZER_PREFIX}{name} would have no effect: {_cause_and_fix(name, seen)}"
        )


def _cause_and_fix(name: str, seen: OptimizerReport) -> str:
    if not seen.classes:
        return (
            "no step of a torch.optim.Optimizer was seen in the script. The value cannot be set "
            "under `python -I`, in a container, or in code that is not PyTorch. Pass it as an "
            f"argument instead: list it under `params`, and put {{{name}}} in the command."
        )
    classes = " or ".join(seen.classes)
    if name == "weight_decay":
        return (
            f"no group of {classes} has weight decay, and a group that has none keeps none. Build "
            "the optimizer (or the TrainingArguments) with any weight_decay above 0 for the "
            "weights that should decay. The config's values then replace it."
        )
    counterpart = _COUNTERPARTS.get(name)
    if counterpart in seen.options:
        fix = f"Use {OPTIMIZER_PREFIX}{counterpart} in its place."
    elif seen.options:
        fix = f"Remove it from the config. These can be set: {', '.join(seen.options)}."
    else:
        fix = "Remove it from the config, or pass it to your own code under `params`."
    return f"no group of {classes} has a number for {name}. {fix}"


def refuse_idle_option(axis: str, values: list[float]) -> StabsearchError:
    """The error for an option that was set in the groups, and left training as it was."""
    return StabsearchError(
        f"{axis} changes nothing: the losses are the same from {min(values):g} to "
        f"{max(values):g}, so the map would be false. Either the optimizer does not read it from "
        "its param_groups, or the values are too close to tell apart. Spread them wider, or "
        "list one value."
    )


def rewritten_notes(seen: OptimizerReport) -> list[str]:
    return [
        f"The workload changes {name} as it trains, and trials held it at the config's value. Hold "
        "it in your own job too"
        + (": OneCycleLR and CyclicLR take cycle_momentum=False." if name in _COUNTERPARTS else ".")
        for name in seen.rewritten
    ]
