"""The plan of a rescue: a check of one setting, whose budget follows from where the job broke."""

from dataclasses import replace

from stabsearch.config.plan import Plan, RateAxis
from stabsearch.config.schema import Config
from stabsearch.core.attachment import Declared, Survey
from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError


def check_rescue(
    config: Config,
    within: int | None,
    command: Command | None,
    *,
    own: Survey | None,
    declared: Declared | None,
) -> None:
    """Refuse what a rescue cannot do. `own` and `declared` are as for `make_plan`."""
    if command and not command.is_attached:
        raise StabsearchError(
            "A rescue works from inside the script. Give the command that resumes the job as it "
            "is, with no {lr}."
        )
    if config.scale:
        raise config.error("scale", "A rescue runs the job's own model. Remove `scale`.")
    stated = own or declared
    is_unread = command and not own
    if not (config.job_steps or config.job_samples or is_unread or (stated and stated.job_steps)):
        raise config.error(
            "job_steps",
            "A cure must hold to the job's end. Give the steps that remain from the checkpoint, "
            "as in --set job_steps=60000.",
        )
    if within and config.job_steps and within > config.job_steps:
        raise config.error(
            "job_steps",
            f"--within ({within:,}) is more than the steps that remain (job_steps: "
            f"{config.job_steps:,}). Both count from the checkpoint. Correct one of them.",
        )


def as_rescue(plan: Plan, within: int | None) -> Plan:
    """Its rate is not swept, so a checkpoint may overwrite it. A cap then lowers it instead."""
    assert plan.baseline
    share = plan.budget_share or (plan.budget_steps and plan.budget_steps / plan.job_steps)
    return replace(
        plan,
        within=min(within or plan.job_steps, plan.job_steps),
        rates=RateAxis(values=[plan.baseline.lr]),
        budget_share=share or None,
        default_share=None if share else 1.0,
        scan_seconds=0,
    ).with_lengths()
