"""The workloads that the operator named, and what a request may change in them."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stabsearch.config.own_settings import PROVISIONAL
from stabsearch.config.placeholders import param_values
from stabsearch.config.plan import Plan
from stabsearch.config.reading import parse_overrides
from stabsearch.config.target import Request, resolve
from stabsearch.config.values import listed
from stabsearch.core.axes import AXES
from stabsearch.core.errors import SettingsError, StabsearchError, suggest
from stabsearch.core.secrets import MASK
from stabsearch.executors.devices import default_workers, usable_cores
from stabsearch.hook.optimizer import OPTIONS
from stabsearch.service.models import Kind, Limits, Overrides, Refusal, Sweep, WorkloadInfo
from stabsearch.service.sizes import Size, sizes_of

# An allowed list, so that a key which the config gains later is closed until it is added here.
# `scan` is left out: a pass over all the data is a cost that no limit in steps would bound.
EXTENDABLE = (
    *("budget.share", "budget.steps", "budget.trials", "budget.time"),
    *("confirm", "confirm.runs", "confirm.steps", "confirm.risk"),
)
_SETTINGS = ("lr", *AXES, "max_grad_norm", "warmup_start")
_RANGE = ("low", "high", "log")
_LENGTHS = ("job_steps", "job_samples")
# What the instrument sets from inside a script that is attached to.
_SET_INSIDE = ("lr", "warmup_steps", "max_grad_norm")
_ALLOWED = (
    *(f"{section}.{name}" for section in ("space", "baseline") for name in _SETTINGS),
    *(f"{section}.optimizer.{name}" for section in ("space", "baseline") for name in OPTIONS),
    *(f"space.optimizer.{name}.{end}" for name in OPTIONS for end in _RANGE),
    *("space.lr.low", "space.lr.high", "trial_steps", *_LENGTHS, "seed", "workers", "ranks"),
    *EXTENDABLE,
)
_SCALE = ("scale.sizes", "scale.target", "scale.run_target")
# An extension lifts these once they are spent, and a list of norms may leave clipping as it is.
_MAY_BE_NULL = ("budget.steps", "budget.trials", "space.max_grad_norm")
_DEEPEST_KEY = 4
_LONGEST_TEXT = 200
# A config's keys are checked one by one, and then against each other, an error at a time.
_PASSES = 6


def assignments(overrides: Overrides) -> list[str]:
    """Return the overrides as `--set` takes them. These very strings are checked, and run."""
    if overrides.keys() & _LENGTHS:  # one takes the place of the other, if the config has that
        overrides = dict.fromkeys(_LENGTHS) | overrides
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def flattened(overrides: Mapping[str, Any], depth: int = _DEEPEST_KEY) -> Overrides:
    """`{"budget": {"steps": 5}}` means the same as `{"budget.steps": 5}`."""
    flat: Overrides = {}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and value and depth > 1:
            flat |= {f"{key}.{inner}": item for inner, item in flattened(value, depth - 1).items()}
        else:
            flat[key] = value
    return flat


@dataclass
class Vetting:
    """A request's overrides by their dotted keys, and all that is wrong with them."""

    overrides: Overrides
    problems: dict[str, str] = field(default_factory=dict)
    # The settings that a check lacks. `problems` has one message for them all.
    missing: list[str] = field(default_factory=list)
    plan: Plan | None = None
    # False while the job's length is yet to be read from a script or a Trainer.
    knows_length: bool = True

    def accepted(self) -> Overrides:
        if self.problems:
            raise Refusal(422, "\n".join(dict.fromkeys(self.problems.values())))
        return self.overrides


class Workload:
    def __init__(
        self, name: str, target: str, opened: Sequence[str], limits: Limits, gpus: int
    ) -> None:
        self.name = name
        self.target = target
        self._opened = set(opened)
        self._limits = limits
        self._request = self.request({}, "run")
        self.config = self._request.config
        self._plan = _plan_of(self._request, "run", None)
        gpus = 0 if self.config.device == "cpu" else gpus
        self._most_workers = self.config.workers or default_workers(self.config.device, gpus)
        self._most_ranks = max(self.config.ranks or 1, gpus or usable_cores())
        offered = {param: list[Any]() for param in opened} | param_values(self.config)
        # A secret reaches the sweep from the config's file alone.
        self._offered = {param: each for param, each in offered.items() if MASK not in str(each)}
        params = [
            f"{part}.params.{each}" for part in ("space", "baseline") for each in self._offered
        ]
        ranges = [f"space.params.{name}.{end}" for name in opened for end in _RANGE]
        self._keys = [*_ALLOWED, *params, *ranges, *(_SCALE if self.config.scale else ())]

    def info(self) -> WorkloadInfo:
        """Return the settings on offer. A default that is yet to be read from the job is None."""
        plan = self._plan
        given = flattened(self.config.model_dump())
        given |= {"space.lr": plan.rates.values, "confirm": self.config.confirm.enabled}
        if not (plan.is_attached or self._request.names_an_adapter):
            given |= {f"space.{axis}": values for axis, values in plan.axes.items()}
            given["trial_steps"] = plan.trial_steps
            given["job_steps"] = None if plan.job_samples else plan.job_steps
        return WorkloadInfo(name=self.name, settings={key: given.get(key) for key in self._keys})

    @property
    def kinds(self) -> list[Kind]:
        """What may be asked of it. A rescue works from inside the job, on the job's own model."""
        if self._plan.has_only_curves or self._plan.scale:
            return ["run", "check"]
        return ["run", "check", "rescue"]

    def takes(self, key: str) -> bool:
        """Whether the key reaches the job. A script's must be passed to it, or set inside it."""
        plan = self._plan
        setting = "batch_size" if key == "job_samples" else key.rpartition(".")[2]
        if not plan.command or setting not in _SETTINGS or setting in plan.placeholders:
            return True
        return plan.is_attached and (setting in _SET_INSIDE or key == "baseline.precision")

    def request(self, overrides: Overrides, kind: Kind, within: int | None = None) -> Request:
        request = resolve(self.target, parse_overrides(assignments(overrides)))
        return replace(request, is_rescue=kind == "rescue", within=within)

    def vet_again(self, sweep: Sweep, stored: Plan | None) -> Vetting:
        return self.vet(sweep.set, sweep.kind, sweep.within, stored)

    def vet(
        self,
        overrides: Mapping[str, Any],
        kind: Kind,
        within: int | None = None,
        stored: Plan | None = None,
    ) -> Vetting:
        """Check a request. What is wrong is set aside, so that the rest can be checked too.

        `stored` is the plan in the sweep's folder, with what was read from its script or Trainer.
        """
        found = Vetting(flattened(overrides))
        if within and kind != "rescue":
            found.problems["within"] = "`within` is only for a rescue. Leave it out."
        sound = dict(found.overrides)
        for key, value in itertools.islice(found.overrides.items(), len(self._keys) + 1):
            try:
                self._check_key(key, value)
            except Refusal as refusal:
                found.problems[key] = str(refusal)
                del sound[key]
        for _ in range(_PASSES if len(sound) <= len(self._keys) else 0):
            try:
                request = self.request(sound, kind, within if kind == "rescue" else None)
                found.plan = _plan_of(request, kind, stored)
            except SettingsError as error:
                found.missing += [key for key in error.missing if key not in found.problems]
                problems = {key: _without_flags(text) for key, text in error.problems.items()}
                found.problems = problems | found.problems
                rest = self._set_aside(sound, error)
                if rest == sound:
                    break
                sound = rest
            except StabsearchError as error:
                found.problems[""] = str(error).replace(self.target, self.name)
                break
            else:
                found.knows_length = _knows_length(request, found.plan)
                found.problems = dict(self._excesses(request, found.plan)) | found.problems
                # The scheduler reads these two, however they were spelt.
                found.overrides |= {
                    k: getattr(request.config, k) for k in ("workers", "ranks") if k in sound
                }
                break
        return found

    def _set_aside(self, overrides: Overrides, error: SettingsError) -> Overrides:
        """Without what the error is about, and with any value for what is missing."""
        stand_ins = {f"baseline.{axis}": values[0] for axis, values in self._plan.axes.items()}
        rest = {
            key: value
            for key, value in overrides.items()
            if not any(f"{wrong}.".startswith(f"{key}.") for wrong in error.problems)
        }
        return rest | {key: stand_ins.get(key, 1.0) for key in error.missing}

    def _excesses(self, request: Request, plan: Plan) -> Iterator[tuple[str, str]]:
        """Give each key that is over its limit, and over what the operator's own config asks."""
        config = request.config
        own = self._own_sizes(plan)
        sizes = [
            *sizes_of(plan, self._limits, knows_length=_knows_length(request, plan)),
            Size("workers", "workers", config.workers or 0, self._most_workers),
            Size("ranks", "ranks", config.ranks or 0, self._most_ranks),
        ]
        scale = config.scale
        offered = self.config.scale
        if scale and offered:
            sizes.append(Size("scale.target", "scale.target", scale.target, offered.target))
            if scale.run_target > offered.run_target:
                yield "scale.run_target", "scale.run_target: this workload's target may not be run."
        for key, name, size, limit, fix in sizes:
            most = max(limit, own.get(name, 0))
            if size > most:
                yield key, f"{name} is over this service's limit of {most:,}. {fix}"

    def _own_sizes(self, stored: Plan) -> dict[str, float]:
        plan = self._plan
        if has_been_read(stored):
            with suppress(StabsearchError):  # the config may suit the script only when overridden
                plan = _plan_of(self._request, "run", stored)
        sizes = sizes_of(plan, self._limits, knows_length=_knows_length(self._request, plan))
        return {each.name: each.size for each in sizes}

    def _check_key(self, key: str, value: Any) -> None:
        _, is_param, param = key.partition(".params.")
        param = param if param in self._offered else param.rpartition(".")[0]  # the end of a range
        if key not in self._keys:
            hint = "Its operator can open it with --open." if is_param else suggest(key, self._keys)
            raise Refusal(422, f"A request may not set '{key}' for {self.name}. {hint}")
        # Checked before any parsing, so that the refusal of a huge value is quick.
        most = max(self._limits.cells, self._limits.rates)
        if len(listed(value)) > most:
            raise Refusal(422, f"{key} is over this service's limit of {most:,} values.")
        may_be_null = is_param or key in _MAY_BE_NULL
        for each in listed(value):
            if isinstance(each, float) and not math.isfinite(each):
                raise Refusal(422, f"{key}: {each} is not a number.")
            if isinstance(each, str) and len(each) > _LONGEST_TEXT and not is_param:
                raise Refusal(422, f"{key} is longer than {_LONGEST_TEXT} characters.")
            if isinstance(each, list | Mapping) or (each is None and not may_be_null):
                raise Refusal(
                    422, f"{key} takes a value or a list of values, such as 10 or [1, 2]."
                )
            # Text could be a path or an argument of a command, so only the operator's is passed on.
            free = not is_param or (param in self._opened and isinstance(each, int | float))
            if not free and each not in self._offered[param]:
                offered = json.dumps(list(dict.fromkeys(self._offered[param])))
                more = " and any number" if param in self._opened else ""
                raise Refusal(422, f"{key} may take only the values {offered}{more}.")


def has_been_read(plan: Plan) -> bool:
    """Whether it has the own settings of a script or a Trainer."""
    return bool(plan.own) or plan.declared not in (None, PROVISIONAL)


def _plan_of(request: Request, kind: Kind, stored: Plan | None) -> Plan:
    if stored and has_been_read(stored):
        return request.plan(check=kind != "run", own=stored.own, declared=stored.declared)
    return request.first_plan(check=kind != "run")


def _knows_length(request: Request, plan: Plan) -> bool:
    if request.config.job_steps or request.config.job_samples or has_been_read(plan):
        return True
    is_in_the_script = plan.is_attached and "job_steps" not in plan.placeholders
    return not (is_in_the_script or request.names_an_adapter)


def _without_flags(message: str) -> str:
    """Reword a message for a request, which has no command line."""
    return message.replace("--set ", "").replace("--within", "`within`")


def load_workloads(
    named: Sequence[str], opened: Sequence[str], limits: Limits, gpus: int = 0
) -> dict[str, Workload]:
    """From the values of `--workload NAME=CONFIG` and `--open NAME=PARAM`.

    `gpus` is how many this machine has.
    """
    targets: dict[str, str] = {}
    for text in named:
        name, _, target = text.partition("=")
        if not (target and re.fullmatch(r"\w[\w.-]{0,99}", name)):
            raise StabsearchError(
                f"--workload {text}: write NAME=CONFIG, as in asr=configs/asr.yaml. A name has "
                "letters, digits, dots, dashes and underscores."
            )
        if name in targets:
            raise StabsearchError(f"--workload {name} is given twice. Give each its own name.")
        is_module = ":" in target and ".py:" not in target and not Path(target).exists()
        targets[name] = target if is_module else str(Path(target).expanduser().absolute())
    params: dict[str, list[str]] = {name: [] for name in targets}
    for text in opened:
        name, _, param = text.partition("=")
        if name not in targets or not param.isidentifier():
            raise StabsearchError(
                f"--open {text}: write NAME=PARAM, where NAME is one of: {', '.join(targets)}."
            )
        params[name].append(param)
    return {
        name: Workload(name, target, params[name], limits, gpus) for name, target in targets.items()
    }
