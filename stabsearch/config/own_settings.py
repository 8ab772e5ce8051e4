"""Fill a config in from the settings that a script or a Trainer was seen to have."""

from typing import Any

from stabsearch.config.schema import Baseline, Config
from stabsearch.core.attachment import Declared, Survey
from stabsearch.core.axes import AXES

# Until the script has been looked at, so that the rest of the config can be checked.
_PROVISIONAL_STEPS = 1_000_000
PROVISIONAL = Declared(lr=1.0, job_steps=_PROVISIONAL_STEPS)


def with_own_settings(
    config: Config, placeholders: set[str], own: Survey | None, *, check: bool
) -> Config:
    """They are its baseline and its length, wherever the config gives none."""
    space = config.space
    given = config.baseline
    update: dict[str, Any] = {}
    if not (config.job_steps or config.job_samples) and "job_steps" not in placeholders:
        update["job_steps"] = own.job_steps if own else _PROVISIONAL_STEPS
    job_steps = update.get("job_steps") or config.job_steps
    seen: dict[str, Any] = {"lr": own.lr if own else 1.0}
    if "warmup_steps" not in placeholders:
        warmup = own.warmup_steps if own else 0
        seen["warmup_steps"] = min(warmup, job_steps or warmup)
    if own and "precision" not in placeholders:
        seen["precision"] = _precision(config, own)
        update["space"] = space.model_copy(update={"precision": [seen["precision"]]})
    # A value that the command passes is not the script's own, and several leave it open.
    listed = {name: getattr(space, name) or [] for name in AXES} | space.params
    is_open = any(len(listed.get(name, ())) > 1 for name in placeholders)
    if given or check or not is_open:
        stated = {name: getattr(given, name) for name in given.model_fields_set} if given else {}
        update["baseline"] = Baseline.model_construct(**seen | stated)
    return config.model_copy(update=update)


def with_declared(config: Config, declared: Declared, *, check: bool) -> Config:
    """A Trainer's settings are its baseline and its length, wherever the config gives none."""
    space = config.space
    given = config.baseline
    update: dict[str, Any] = {}
    warmups = [each for each in space.warmup_steps or () if isinstance(each, int)]
    shortest = max(config.trial_steps or 0, *warmups, 0)
    steps = declared.job_steps
    size = declared.batch_size
    if not (config.job_steps or config.job_samples) and steps and steps >= shortest:
        is_resized = size and space.batch_size and space.batch_size != [size]
        update = {"job_samples": steps * size} if size and is_resized else {"job_steps": steps}
    seen = {name: getattr(declared, name) for name in ("lr", *AXES)}
    seen["warmup_steps"] = min(declared.warmup_steps, config.job_steps or declared.warmup_steps)
    if space.batch_size and not size:
        seen["batch_size"] = space.batch_size[0]
    seen = {name: value for name, value in seen.items() if value is not None}
    # A single value in the space is meant for every run.
    seen |= {n: values[0] for n in AXES if len(values := getattr(space, n) or []) == 1}
    if given or check or (declared.lr and not config.scale):
        stated = {name: getattr(given, name) for name in given.model_fields_set} if given else {}
        update["baseline"] = Baseline.model_construct(**seen | stated)
    else:
        lacking = [n for n in ("precision", "batch_size") if n in seen and not getattr(space, n)]
        update["space"] = space.model_copy(update={name: [seen[name]] for name in lacking})
    return config.model_copy(update=update)


def _precision(config: Config, own: Survey) -> str:
    key = "baseline.precision"
    wanted = config.baseline.precision if config.baseline else None
    if not wanted and config.space.precision:
        key = "space.precision"
        wanted = config.space.precision[0]
    if wanted and not own.can_run_in(wanted):
        raise config.error(
            key,
            f"The script trains in {own.precision}, and {wanted} cannot be set from inside it. "
            "Leave that out, or pass it to the script as {precision}.",
        )
    return wanted or own.precision
