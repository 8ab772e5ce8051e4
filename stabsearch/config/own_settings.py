"""Fill a config in from the settings that a script was seen to have."""

from typing import Any

from stabsearch.config.schema import Baseline, Config
from stabsearch.core.attachment import Survey
from stabsearch.core.axes import AXES

# Until the script has been looked at, so that the rest of the config can be checked.
_PROVISIONAL_STEPS = 1_000_000


def with_own_settings(
    config: Config, placeholders: set[str], own: Survey | None, *, check: bool
) -> Config:
    """They are its baseline and its length, wherever the config gives none."""
    space, given = config.space, config.baseline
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


def _precision(config: Config, own: Survey) -> str:
    key, wanted = "baseline.precision", config.baseline.precision if config.baseline else None
    if not wanted and config.space.precision:
        key, wanted = "space.precision", config.space.precision[0]
    if wanted and not own.can_run_in(wanted):
        raise config.error(
            key,
            f"The script trains in {own.precision}, and {wanted} cannot be set from inside it. "
            "Leave that out, or pass it to the script as {precision}.",
        )
    return wanted or own.precision
