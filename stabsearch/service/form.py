"""The page's form: its fields, and how typed text becomes overrides."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stabsearch.config.reading import parse_overrides
from stabsearch.config.values import Count
from stabsearch.config.yaml_format import read_yaml
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import PRECISIONS
from stabsearch.service.models import FormField, Kind, Overrides
from stabsearch.service.workloads import Workload, flattened

_PRECISIONS = ", ".join(PRECISIONS)
# Each key's label and help. Those up to the share are shown at once.
_FIELDS = {
    "within": ("It broke within", "Steps from where the workload starts. Without it, all of them."),
    "baseline.lr": ("Learning rate", "The peak rate that you mean to launch, such as 3e-4."),
    "baseline.warmup_steps": ("Warmup", "In steps, or as a share of the job, such as 1%."),
    "baseline.precision": ("Precision", f"One of {_PRECISIONS}."),
    "baseline.batch_size": ("Batch size", "Samples per step, over all ranks."),
    "space.warmup_steps": ("Warmups to try", "Steps or shares of the job, such as 0, 100, 2%."),
    "space.precision": ("Precisions to try", f"Any of {_PRECISIONS}."),
    "space.batch_size": ("Batch sizes to try", "Samples per step, such as 32, 128."),
    "job_steps": ("Steps of the job", "The real job's length, which the answer is for."),
    "budget.share": (
        "Share of the job to spend",
        "All that is run, such as 20%. By default 10%, or what is needed.",
    ),
    "job_samples": (
        "Samples of the job",
        "In place of its steps: batch sizes then get equal data.",
    ),
    "budget.trials": ("Trials in the search", "At most this many, in all."),
    "budget.steps": ("Steps in the search", "At most this many, in all."),
    "budget.time": ("Time limit", "For everything, such as 10m or 1h30m."),
    "space.lr.low": ("Lowest learning rate", "Without it, the range is found for you."),
    "space.lr.high": ("Highest learning rate", "Without it, the range is found for you."),
    "space.lr": ("Only these learning rates", "In place of a range, such as 1e-4, 3e-4."),
    "space.max_grad_norm": ("Clipping norms to try", "null keeps the workload's own."),
    "space.warmup_start": ("Start of the warmup", "As a share of the peak rate, such as 0.1."),
    "baseline.max_grad_norm": ("Clipping norm", "Gradients are clipped at this norm."),
    "baseline.warmup_start": ("Start of the warmup", "As a share of the peak rate, such as 0.1."),
    "space.optimizer.weight_decay": ("Weight decays to try", "For the groups that have any."),
    "space.optimizer.beta1": ("Values of beta1 to try", "Such as 0.9, 0.95."),
    "space.optimizer.beta2": ("Values of beta2 to try", "Such as 0.95, 0.999."),
    "space.optimizer.eps": ("Values of eps to try", "Such as 1e-8, 1e-6."),
    "space.optimizer.momentum": (
        "Values of momentum to try",
        "For SGD or Muon, such as 0.9, 0.95.",
    ),
    "baseline.optimizer.weight_decay": ("Weight decay", "For the groups that have any."),
    "baseline.optimizer.beta1": ("beta1", "Without it, the optimizer's own."),
    "baseline.optimizer.beta2": ("beta2", "Without it, the optimizer's own."),
    "baseline.optimizer.eps": ("eps", "Without it, the optimizer's own."),
    "baseline.optimizer.momentum": ("Momentum", "Without it, the optimizer's own."),
    "trial_steps": ("Steps of a trial", "Longer trials see later failures, and cost more."),
    "confirm": ("Confirm the answer", "false gives the map alone."),
    "confirm.runs": ("Confirming runs", "Fresh seeds that the answer must pass."),
    "confirm.steps": ("Steps of a confirming run", "Of the job's own schedule."),
    "confirm.risk": ("Risk to prove", "0.1 takes 29 runs, and 0.05 takes 59."),
    "scale.sizes": ("Small sizes", "Three or more, from which the target is forecast."),
    "scale.target": ("Target size", "The size of the job's own model."),
    "scale.run_target": ("Run the target", "false gives the forecast alone."),
    "ranks": ("Ranks", "Processes, and GPUs, for each trial."),
    "workers": ("Workers", "Trials at once."),
    "seed": ("Seed", "Another gives other trials."),
}
_USUAL = list(_FIELDS)[: list(_FIELDS).index("budget.share") + 1]
# How the keys begin that mean nothing to each kind.
_UNUSED = {
    "run": ("within", "baseline."),
    "check": ("within", "space."),
    "rescue": ("space.", "confirm", "trial_steps", "budget.trials"),
}
_COUNT = TypeAdapter[int](Count)
_UNREADABLE = "This cannot be read. Write a value such as 10, or several with commas between."


def fields_of(workload: Workload, kind: Kind) -> list[FormField]:
    settings = workload.info().settings | {"within": None}
    params = [key for key in settings if ".params." in key and key.count(".") == 2]
    keys = [key for key in _FIELDS if key in settings] + params
    return [
        field_of(key, settings[key])
        for key in keys
        if not key.startswith(_UNUSED[kind]) and workload.takes(key)
    ]


def field_of(key: str, default: Any) -> FormField:
    param = key.partition(".params.")[2]
    label, help = _FIELDS.get(key) or (param, "One of the workload's own settings.")
    return FormField(key=key, label=label, help=help, default=_typed(default), usual=key in _USUAL)


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return "" if value == [None] else ", ".join(_typed(each) or "null" for each in value)
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def read_fields(fields: Mapping[str, str]) -> tuple[Overrides, dict[str, str]]:
    """Return the overrides, and each field's error. A list needs no brackets here."""
    overrides = Overrides()
    errors = dict[str, str]()
    for key, typed in fields.items():
        text = typed.strip()
        if not text:
            continue
        is_list = key.startswith(("space.", "scale.sizes")) and "," in text and text[0] not in "[{"
        value = f"[{text}]" if is_list else text
        try:
            overrides |= flattened(parse_overrides([f"{key}={value}"]))
        except StabsearchError as error:
            errors[key] = str(error) if _is_yaml(value) else _UNREADABLE
    for outer, inner in itertools.permutations(overrides, 2):
        if inner.startswith(f"{outer}.") and overrides[outer] is not True:
            errors[outer] = f"This cannot be set together with {inner}. Empty one of them."
    return overrides, errors


def take_within(overrides: Overrides, errors: dict[str, str]) -> int | None:
    """Remove and return `within`, which is typed as a setting is, but is none."""
    given = overrides.pop("within", None)
    try:
        return None if given is None else _COUNT.validate_python(given)
    except ValidationError:
        errors["within"] = "Give a whole number of steps above 0, such as 1500."
        return None


def _is_yaml(text: str) -> bool:
    """Whether it parses. If not, the parser's message would mean nothing beside a form's field."""
    try:
        read_yaml(text)
    except ValueError:
        return False
    return True
