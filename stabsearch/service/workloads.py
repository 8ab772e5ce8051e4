"""The workloads that the operator named, and what a request may change in them."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.config.reading import parse_overrides
from stabsearch.config.schema import Config
from stabsearch.config.target import resolve
from stabsearch.config.values import listed
from stabsearch.core.axes import AXES
from stabsearch.core.errors import SettingsError, StabsearchError, suggest
from stabsearch.core.secrets import MASK
from stabsearch.executors.devices import default_workers, usable_cores
from stabsearch.hook.optimizer import OPTIONS
from stabsearch.service.models import Kind, Limits, Overrides, Refusal, WorkloadInfo

# An allowed list, so that a key which the config gains later is closed until it is added here.
# `scan` is left out: a pass over all the data is a cost that no limit in steps would bound.
EXTENDABLE = (
    *("budget.share", "budget.steps", "budget.trials", "budget.time"),
    *("confirm", "confirm.runs", "confirm.steps", "confirm.risk"),
)
_SETTINGS = ("lr", *AXES, "max_grad_norm", "warmup_start")
_RANGE = ("low", "high", "log")
_ALLOWED = (
    *(f"{section}.{name}" for section in ("space", "baseline") for name in _SETTINGS),
    *(f"{section}.optimizer.{name}" for section in ("space", "baseline") for name in OPTIONS),
    *(f"space.optimizer.{name}.{end}" for name in OPTIONS for end in _RANGE),
    *("space.lr.low", "space.lr.high", "trial_steps", "job_steps", "seed", "workers", "ranks"),
    *EXTENDABLE,
)
_SCALE = ("scale.sizes", "scale.target", "scale.run_target")
# An extension lifts these once they are spent, and a list of norms may leave clipping as it is.
_MAY_BE_NULL = ("budget.steps", "budget.trials", "space.max_grad_norm")
_DEEPEST_KEY = 4
_LONGEST_TEXT = 200
_PREFLIGHT_TRIALS = 4
# A config's keys are checked one by one, and then against each other, an error at a time.
_PASSES = 6


def assignments(overrides: Overrides) -> list[str]:
    """As `--set` takes them. These very strings are checked, and later run."""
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

    def accepted(self) -> Overrides:
        if self.problems:
            raise Refusal(422, "\n".join(dict.fromkeys(self.problems.values())))
        return self.overrides


class Workload:
    def __init__(
        self, name: str, target: str, opened: Sequence[str], limits: Limits, gpus: int
    ) -> None:
        self.name, self.target = name, target
        self._opened, self._limits = set(opened), limits
        self.config, self._plan = self._planned({}, "run")
        gpus = 0 if self.config.device == "cpu" else gpus
        self._most_workers = self.config.workers or default_workers(self.config.device, gpus)
        self._most_ranks = max(self.config.ranks or 1, gpus or usable_cores())
        self._offered: dict[str, list[Any]] = {param: [] for param in opened}
        self._offered |= self.config.space.params
        for param, value in self.config.baseline.params.items() if self.config.baseline else ():
            self._offered[param] = [*self._offered.get(param, []), value]
        # A secret reaches the sweep from the config's file alone.
        self._offered = {name: v for name, v in self._offered.items() if MASK not in str(v)}
        params = [
            f"{part}.params.{each}" for part in ("space", "baseline") for each in self._offered
        ]
        ranges = [f"space.params.{name}.{end}" for name in opened for end in _RANGE]
        self._keys = [*_ALLOWED, *params, *ranges, *(_SCALE if self.config.scale else ())]

    def info(self) -> WorkloadInfo:
        plan, given = self._plan, flattened(self.config.model_dump())
        given |= {f"space.{axis}": values for axis, values in plan.axes.items()}
        given |= {
            "space.lr": plan.rates.values,
            "trial_steps": plan.trial_steps,
            "job_steps": plan.job_steps,
            "confirm": self.config.confirm.enabled,
        }
        return WorkloadInfo(name=self.name, settings={key: given.get(key) for key in self._keys})

    def takes(self, setting: str) -> bool:
        """A script keeps to itself whatever its command does not pass."""
        is_passed = setting not in _SETTINGS or setting in self._plan.placeholders
        is_passed |= self._plan.is_attached and setting in ("lr", "warmup_steps", "max_grad_norm")
        return is_passed or not self._plan.command

    def vet(self, overrides: Mapping[str, Any], kind: Kind) -> Vetting:
        """What is wrong is set aside, so that the rest can be checked too."""
        found = Vetting(flattened(overrides))
        sound = dict(found.overrides)
        for key, value in itertools.islice(found.overrides.items(), len(self._keys) + 1):
            try:
                self._check_key(key, value)
            except Refusal as refusal:
                found.problems[key] = str(refusal)
                del sound[key]
        for _ in range(_PASSES if len(sound) <= len(self._keys) else 0):
            try:
                config, found.plan = self._planned(sound, kind)
            except SettingsError as error:
                found.missing += [key for key in error.missing if key not in found.problems]
                found.problems = error.problems | found.problems
                if sound == (sound := self._set_aside(sound, error)):
                    break
            except StabsearchError as error:
                found.problems[""] = str(error).replace(self.target, self.name)
                break
            else:
                found.problems = dict(self._excesses(config, found.plan)) | found.problems
                # The scheduler reads these two, however they were spelt.
                found.overrides |= {
                    k: getattr(config, k) for k in ("workers", "ranks") if k in sound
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

    def _excesses(self, config: Config, plan: Plan) -> Iterator[tuple[str, str]]:
        """What the operator's own config asks for is within the limits."""
        own = {what: size for _, what, size, _ in _sizes(self._plan, self._limits)}
        sizes = [
            *_sizes(plan, self._limits),
            ("workers", "workers", config.workers or 0, self._most_workers),
            ("ranks", "ranks", config.ranks or 0, self._most_ranks),
        ]
        if (scale := config.scale) and (offered := self.config.scale):
            sizes.append(("scale.target", "scale.target", scale.target, offered.target))
            if scale.run_target > offered.run_target:
                yield "scale.run_target", "scale.run_target: this workload's target may not be run."
        for key, what, size, limit in sizes:
            if size > (most := max(limit, own.get(what, 0))):
                yield key, f"{what} is over this service's limit of {most:,}. Lower it."

    def _planned(self, overrides: Overrides, kind: Kind) -> tuple[Config, Plan]:
        request = resolve(self.target, parse_overrides(assignments(overrides)))
        return request.config, request.plan(check=kind == "check")

    def _check_key(self, key: str, value: Any) -> None:
        _, is_param, param = key.partition(".params.")
        param = param if param in self._offered else param.rpartition(".")[0]  # the end of a range
        if key not in self._keys:
            hint = "Its operator can open it with --open." if is_param else suggest(key, self._keys)
            raise Refusal(422, f"A request may not set '{key}' for {self.name}. {hint}")
        # Checked before any parsing, so that the refusal of a huge value is quick.
        if len(listed(value)) > (most := max(self._limits.cells, self._limits.rates)):
            raise Refusal(422, f"{key} is over this service's limit of {most:,} values.")
        for each in listed(value):
            if isinstance(each, float) and not math.isfinite(each):
                raise Refusal(422, f"{key}: {each} is not a number.")
            if isinstance(each, str) and len(each) > _LONGEST_TEXT and not is_param:
                raise Refusal(422, f"{key} is longer than {_LONGEST_TEXT} characters.")
            if isinstance(each, list | Mapping) or (
                each is None and not is_param and key not in _MAY_BE_NULL
            ):
                raise Refusal(
                    422, f"{key} takes a value or a list of values, such as 10 or [1, 2]."
                )
            # Text could be a path or an argument of a command, so only the operator's is passed on.
            free = not is_param or (param in self._opened and isinstance(each, int | float))
            if not free and each not in self._offered[param]:
                offered = json.dumps(list(dict.fromkeys(self._offered[param])))
                more = " and any number" if param in self._opened else ""
                raise Refusal(422, f"{key} may take only the values {offered}{more}.")


def _sizes(plan: Plan, limits: Limits) -> Iterator[tuple[str, str, float, float]]:
    """For each thing that is limited: the key to lower, its name, its size and its limit."""
    cells = math.prod(map(len, plan.axes.values()))
    own: dict[str, Any] = plan.baseline.cell.axes() if plan.baseline else {}
    axes = {name: [*values, own.get(name, values[0])] for name, values in plan.axes.items()}
    trial = max(plan.trial_steps, 2 * max(axes["warmup_steps"]))
    # With no budget, a search ends by itself after about this many trials at most.
    trials = plan.budget_trials or (1 if plan.budget_steps else 40 + round(16 * cells**0.5))
    confirmation = plan.confirm_runs * max(plan.confirm_steps, trial)
    share_steps = round((plan.share or 0) * plan.job_steps + plan.steps_on_top)
    seconds, part = (
        round(min(plan.budget_seconds or 0, 1e18)),
        "baseline" if plan.check else "space",
    )
    yield "space", "The number of cells in space", cells, limits.cells
    yield "space.lr", "The number of rates in space.lr", len(plan.rates.values or []), limits.rates
    yield f"{part}.batch_size", "batch_size", max(axes["batch_size"]), limits.batch_size
    yield "budget.steps", "budget.steps", plan.budget_steps or 0, limits.steps
    name = "budget.share, in steps," if plan.budget_share else "The default budget, in steps,"
    yield "budget.share", name, share_steps, limits.steps
    yield "budget.time", "budget.time, in seconds,", seconds, limits.seconds
    if plan.share:  # it caps both, but not the preflight, which may run a few whole trials
        trials, trial, confirmation = _PREFLIGHT_TRIALS, plan.trial_steps, 0
    yield "", "The search's budget (trials times their steps)", trials * trial, limits.steps
    yield "confirm.runs", "The confirmation (runs times their steps)", confirmation, limits.steps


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
