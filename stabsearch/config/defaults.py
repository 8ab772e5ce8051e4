"""From a config to a plan: fill in what it leaves out, and check its keys against each other."""

import math
from dataclasses import replace
from typing import Any

from stabsearch.config import lengths
from stabsearch.config.own_settings import with_declared, with_own_settings
from stabsearch.config.plan import Plan, RateAxis
from stabsearch.config.schema import Config
from stabsearch.config.sizes import MAX_CELLS
from stabsearch.config.values import steps_in
from stabsearch.core.attachment import Declared, Survey
from stabsearch.core.axes import AXES
from stabsearch.core.command import Command
from stabsearch.core.errors import SettingsError
from stabsearch.core.scale import Scale
from stabsearch.core.settings import Settings, flattened
from stabsearch.core.template import Template

SCAN_SECONDS = 10.0
# A script's own warmup is kept, unless the default one is this many times as long.
OWN_WARMUP_RATIO = 4
_DEFAULTS: dict[str, Any] = {name: axis.default for name, axis in AXES.items()}


def make_plan(
    config: Config,
    label: str,
    *,
    check: bool,
    templates: tuple[Template, ...] = (),
    own: Survey | None = None,
    declared: Declared | None = None,
) -> Plan:
    """`own` and `declared` have a script's or a Trainer's settings, once they have been read."""
    command = Command(argv=tuple(config.command or ()), templates=templates)
    if command.is_attached:
        config = with_own_settings(config, command.placeholders, own, check=check)
    elif declared:
        config = with_declared(config, declared, check=check)
    config = _with_job_steps(config)
    space = config.space
    confirm = config.confirm
    scale = _scale(config)
    if config.budget.share or scale:
        _job_steps(config, "budget.share" if config.budget.share else "scale")
    default_share = _default_share(config)
    share = config.budget.share or default_share
    # With no failure in n runs, the risk is under 1 - 0.05 ** (1 / n) at 95% confidence.
    runs_for_risk = math.ceil(math.log(0.05) / math.log1p(-confirm.risk)) if confirm.risk else 0
    runs = max(confirm.runs or 0, runs_for_risk)
    trial_steps = config.trial_steps or max(5, min(100, config.job_steps or 100))
    baseline = _baseline(config, required=check)
    given = {name: getattr(space, name) for name in _DEFAULTS if getattr(space, name)}
    if space.warmup_steps:
        given["warmup_steps"] = list({_warmup(config, each) for each in space.warmup_steps})
    options = space.optimizer.model_dump(exclude_none=True)
    given |= flattened({"params": space.params, "optimizer": options})
    given |= {scale.axis: scale.sizes} if scale else {}
    clipping = space.max_grad_norm or [baseline.cell.max_grad_norm if baseline else None]
    axes: dict[str, list[Any]] = {
        name: [value] for name, value in (baseline.cell.axes() if baseline else _DEFAULTS).items()
    }
    axes.pop("max_grad_norm", None)
    sets_warmup = command.is_attached or "warmup_steps" in command.placeholders
    if not check and (not config.command or sets_warmup):
        warmups = {round(part * trial_steps) for part in (0, 0.05, 0.15, 0.4)}
        if share and config.job_steps:
            warmups = set(lengths.warmups(share * config.job_steps, config.job_steps))
        seen = own or declared
        if seen and baseline and seen.warmup_steps >= max(warmups) / OWN_WARMUP_RATIO:
            warmups = set()
        axes["warmup_steps"] = list(warmups | set(axes["warmup_steps"] if baseline else ()))
    axes |= given | ({"max_grad_norm": clipping} if len(clipping) > 1 else {})
    for name in ("warmup_steps", "batch_size"):
        axes[name] = sorted(axes[name])
    _check_ranks(config, [*axes["batch_size"], *([baseline.cell.batch_size] if baseline else [])])
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        count = f"{size:,}" if size < 10**15 else "far too many"
        raise config.error(
            "space",
            f"space has {count} cells, and at most {MAX_CELLS:,} are supported. List fewer values.",
        )
    warmup = max(*axes["warmup_steps"], baseline.cell.warmup_steps if baseline else 0)
    job_steps = config.job_steps or max(10 * trial_steps, 2 * warmup)
    if job_steps < max(warmup, trial_steps):
        key, value = (
            ("warmup_steps", warmup) if warmup > job_steps else ("trial_steps", trial_steps)
        )
        raise config.error(
            "job_steps",
            f"{key} ({value}) is longer than the job (job_steps: {job_steps}). "
            "Correct one of them.",
        )
    scan_seconds = config.scan.time or (None if config.scan.forward else SCAN_SECONDS)
    pinned = config.baseline.model_fields_set if config.baseline else set()
    plan = Plan(
        label=label,
        rates=RateAxis(**space.lr.model_dump()),
        axes=axes,
        chosen=[*given, *sorted(pinned & {"batch_size"} - given.keys())],
        max_grad_norm=clipping[0] if len(clipping) == 1 else None,
        warmup_start=space.warmup_start or (baseline.cell.warmup_start if baseline else 0.0),
        baseline=baseline,
        trial_steps=trial_steps,
        job_steps=job_steps,
        budget_steps=config.budget.steps,
        budget_trials=config.budget.trials,
        budget_seconds=config.budget.time,
        confirm_runs=(runs or 10) if confirm.enabled else 0,
        confirm_steps=confirm.steps or min(10 * trial_steps, job_steps),
        seed=config.seed,
        check=check,
        scan_seconds=scan_seconds if config.scan.enabled and not config.command else 0,
        command=config.command,
        templates=templates,
        scan_forward=config.scan.forward,
        scale=scale,
        ranks=config.ranks or 1,
        budget_share=config.budget.share,
        default_share=default_share,
        job_samples=config.job_samples,
        own=own,
        declared=declared,
        warmup_percentages={
            str(_warmup(config, each)): each
            for each in space.warmup_steps or ()
            if isinstance(each, str) and config.job_samples
        },
    )
    if not share:
        return plan
    set_lengths = {
        "trial_steps": config.trial_steps,
        "confirm.steps": confirm.steps,
        "confirm.runs": runs,
    }
    chosen = [*plan.chosen, *filter(set_lengths.get, set_lengths)]
    return replace(plan, chosen=chosen).with_lengths()


def _with_job_steps(config: Config) -> Config:
    """Under `job_samples`, with the steps of the largest batch size as `job_steps`."""
    if not config.job_samples:
        return config
    if config.job_steps:
        raise config.error("job_samples", "job_steps and job_samples are both given. Keep one.")
    own = config.baseline.batch_size if config.baseline else None
    sizes = [*(config.space.batch_size or []), *filter(None, [own])]
    if config.command and not sizes:
        raise config.error(
            "job_samples",
            "job_samples needs the script's batch size. Give space.batch_size, or else job_steps.",
        )
    steps = math.ceil(config.job_samples / max(sizes, default=_DEFAULTS["batch_size"]))
    return config.model_copy(update={"job_steps": steps})


def _default_share(config: Config) -> float | None:
    """Before the preflight. A config that sets lengths or counts gets what those need instead."""
    budget = config.budget
    confirm = config.confirm
    if budget.share or not config.job_steps:
        return None
    sets_lengths = config.trial_steps or confirm.steps
    sets_counts = budget.steps or budget.trials or confirm.runs or confirm.risk
    if (sets_lengths or sets_counts or not confirm.enabled) and not config.scale:
        return None
    return max(lengths.DEFAULT_SHARE, lengths.needed_steps(config.job_steps) / config.job_steps)


def _check_ranks(config: Config, batch_sizes: list[int]) -> None:
    ranks = config.ranks or 1
    if ranks > 1 and ":" in config.device:
        raise config.error(
            "ranks",
            f"{ranks} ranks need a GPU each, and device is {config.device}. Use `device: cuda`, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES.",
        )
    for size in () if config.command else batch_sizes:
        if size % ranks:
            raise config.error(
                "ranks",
                f"batch_size is the total over all ranks, and {size} cannot be split among "
                f"{ranks}. Give a multiple of it, such as {-(-size // ranks) * ranks}.",
            )


def _scale(config: Config) -> Scale | None:
    if not (given := config.scale):
        return None
    name = given.param
    if name in config.space.params:
        raise config.error(
            "scale", f"{name} is under both scale and space.params. Remove it from space.params."
        )
    if config.baseline and config.baseline.params.get(name, given.target) != given.target:
        raise config.error(
            "baseline",
            f"baseline.params.{name} differs from scale.target ({given.target}), which is the size "
            "that is judged. Remove it.",
        )
    return replace(
        Scale(**given.model_dump()),
        sizes=sorted(given.sizes),
        run_target=given.run_target and config.confirm.enabled,
    )


def _job_steps(config: Config, key: str) -> int:
    if not config.job_steps:
        what = "A warmup given as a percentage" if key.endswith("warmup_steps") else key
        raise config.error(key, f"{what} needs the job's length. Add `job_steps`.")
    return config.job_steps


def _warmup(config: Config, given: int | str, key: str = "space.warmup_steps") -> int:
    return given if isinstance(given, int) else steps_in(given, _job_steps(config, key))


def _missing(config: Config, keys: list[str]) -> SettingsError:
    problem = f"{' and '.join(keys)} {'are' if keys[1:] else 'is'} missing"
    message = f"{problem}, and the space has several. Say which you mean."
    if "baseline.lr" in keys:
        message = (
            f"{problem}. Give the settings that you mean to launch under `baseline`, or to `check` "
            "as --lr, --warmup-steps, --precision and --batch-size."
        )
    error = config.error("baseline", message)
    error.missing, error.problems = (
        keys,
        dict.fromkeys(keys, f"{problem}. Set what you mean to launch."),
    )
    return error


def _baseline(config: Config, *, required: bool) -> Settings | None:
    """What the baseline leaves out comes from the space, where that has one value to offer."""
    if config.baseline is None and not required:
        return None
    space = config.space
    fields = config.baseline.model_dump(exclude_none=True) if config.baseline else {}
    offered = {name: getattr(space, name) or [default] for name, default in _DEFAULTS.items()}
    offered["lr"] = space.lr.values or []
    missing = [name for name, values in offered.items() if name not in fields and len(values) != 1]
    if missing:
        raise _missing(config, [f"baseline.{name}" for name in sorted(missing, key="lr".__ne__)])
    # A swept param that the baseline leaves out stays at the factory's own default.
    fixed = {name: values[0] for name, values in space.params.items() if len(values) == 1}
    defaults = {name: values[0] for name, values in offered.items() if values}
    clipping, *others = space.max_grad_norm or [None]
    defaults |= {"max_grad_norm": None if others else clipping, "warmup_start": space.warmup_start}
    target = {config.scale.param: config.scale.target} if config.scale else {}
    fields = defaults | fields | {"params": fixed | fields.get("params", {}) | target}
    options = space.optimizer.model_dump(exclude_none=True)
    fixed_options = {name: values[0] for name, values in options.items() if len(values) == 1}
    fields["optimizer"] = fixed_options | fields.get("optimizer", {})
    if config.job_samples:
        steps = math.ceil(config.job_samples / fields["batch_size"])
        config = config.model_copy(update={"job_steps": steps})
    warmup = _warmup(config, fields["warmup_steps"], "baseline.warmup_steps")
    return Settings.from_dict(fields | {"warmup_steps": warmup})
