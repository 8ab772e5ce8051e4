"""Causes that an audit finds: they spoil a job, and no loss goes NaN."""

from typing import Any

import numpy as np

from stabsearch.core.summary import Diagnosis
from stabsearch.core.torch_warnings import warning_line
from stabsearch.core.worker_reports import Audit, BadTarget, ScheduleReport, WeightReport
from stabsearch.diagnosis.findings import facts_of, place_of, some, swallowed_finding

# A schedule is spent early if it gives next to nothing for this share of the job. Or if it is
# held for most of it at a useless share of its peak. A low one gets a warning.
SPENT_SHARE, LEVEL_SHARE = 0.25, 0.75
USELESS_FLOOR, LOW_FLOOR = 0.02, 0.11
# A schedule that still moves is spent if its peak is this share of the rate that it was built with.
NO_RATE = 1e-5
NOTED_RISE = 1.1
# An overflow does harm if it moves the output by this share of its largest value.
OUTPUT_CHANGE = 0.1
_IF_MEANT = "If they are frozen on purpose, say so with `requires_grad_(False)`."


def untrained_weights(report: WeightReport) -> Diagnosis | None:
    if names := report.left_out:
        finding = f"These weights get a gradient, but are in no optimizer: {some(names)}."
        if report.none_trained:
            finding = f"No weight of the model is in the optimizer: {some(names)}."
        if report.strays:
            finding += f" The optimizer holds {report.strays} tensors that the model does not use."
        advice = (
            "Build the optimizer last, from all the weights, after any layer is added or replaced. "
            f"Keep layers in an nn.ModuleList, not a list. {_IF_MEANT}"
        )
    elif names := report.cut_off:
        finding = f"The loss depends on these weights, but no gradient reaches them: {some(names)}."
        advice = (
            "Look for a `.detach()`, `.data`, a new tensor, or a step with no slope such as "
            f"`round()`, between them and the loss. {_IF_MEANT}"
        )
        if report.behind_checkpoint:
            finding += " They run inside a re-entrant checkpoint whose inputs need no gradient."
            advice = "Pass `use_reentrant=False`, or call `model.enable_input_require_grads()`."
    else:
        return None
    return _found("untrained_weights", finding, advice, where=names[0], evidence={"weights": names})


def zeroed_gradients(report: WeightReport) -> Diagnosis | None:
    if not (names := report.zeroed):
        return None
    return _found(
        "not_learning",
        "The gradients are zero at the update, although the backward pass computed them. So these "
        f"weights learn nothing: {some(names)}.",
        "Look between `backward()` and `step()`: for a `zero_grad()`, a clipping norm or value of "
        "0, which does not mean 'off', or a hook that clears the gradients.",
        phase="update",
        step=1,
        where=names[0],
        evidence={"weights": names},
    )


def is_spent_from_the_start(report: ScheduleReport) -> bool:
    """Whether it gives 0 throughout, or next to none of the rate that it was built with."""
    if report.spent_after is None:
        return False
    share = USELESS_FLOOR if report.level_after == 0 else NO_RATE
    return report.peak_rate <= share * report.built_rate


def bad_schedule(report: ScheduleReport, job_steps: int) -> Diagnosis | None:
    if is_spent_from_the_start(report):
        rate = f"at most {report.peak_rate:.2g}" if report.peak_rate else "0"
        return _found(
            "bad_schedule",
            f"The schedule gives a learning rate of {rate} throughout the job's {job_steps:,} "
            "steps: it is spent before the first.",
            "A scheduler that is loaded from a checkpoint may already be past its end. Build a new "
            "one for this job, and check its total steps.",
            step=0,
            where="the scheduler",
        )
    if (step := report.negative_after) is not None:
        what = "turns the learning rate negative"
    elif (step := report.raises_after) is not None:
        what = f"raises ({report.error})"
    elif (step := _early(report.spent_after, SPENT_SHARE, job_steps)) is not None:
        what = "leaves under a thousandth of the peak learning rate"
    elif (step := _at_its_floor(report, USELESS_FLOOR, job_steps)) is not None:
        what = f"stays at {report.floor:.2g} of the peak learning rate"
    else:
        return None
    return _found(
        "bad_schedule",
        f"The schedule {what} after step {step:,}, in a job of {job_steps:,} steps.",
        "Size the schedule for the job (in a factory, `trial.job_steps`), in steps and not in "
        "epochs, or correct `job_steps`. It was stepped to the job's end without training.",
        step=step,
        where="the scheduler",
    )


def bad_target(found: BadTarget | None) -> Diagnosis | None:
    if not found:
        return None
    source = f" ({found.source})" if found.source else ""
    unbounded = "" if found.domain.startswith("{") else " With those, the loss is unbounded."
    return _found(
        "bad_target",
        f"`{found.loss}` takes targets in {found.domain}, and these run from {found.low:g} to "
        f"{found.high:g}{source}.{unbounded}",
        f"Bring the targets into {found.domain}, or mask those that mean 'ignore'.",
        phase="loss",
        where=found.loss,
        evidence={"low": found.low, "high": found.high, "source": found.source},
    )


def swallowed_overflow(report: Audit, in_fp32: Audit) -> Diagnosis | None:
    """Blame an overflow only if it changes the output. In 1 / (1 + exp(x)) it is harmless."""
    origin = report.swallowed
    half = np.array(report.output)
    full = np.array(in_fp32.output)
    if not origin or not len(full) or half.shape != full.shape:
        return None
    if np.abs(half - full).max() <= OUTPUT_CHANGE * np.abs(full).max():
        return None
    return _found(
        "overflow",
        f"{swallowed_finding(origin)} The model's output is not what it is in fp32.",
        "Use bf16 or fp32, or compute that line in fp32.",
        phase=origin.phase,
        step=1,
        where=place_of(origin),
        evidence=facts_of(origin),
    )


def warnings_of(report: Audit, job_steps: int) -> list[str]:
    """Describe what is odd, but may well be meant."""
    found = []
    schedule = report.schedule
    if names := report.weights.perhaps_frozen:
        found.append(
            f"These weights are in no optimizer, and do not train: {some(names)}. {_IF_MEANT}"
        )
    if names := report.weights.unused:
        found.append(f"These weights got no gradient in the first steps: {some(names)}.")
    if names := report.weights.side_terms_only:
        found.append(
            f"Only an auxiliary term of the loss, such as a balancing loss, reaches these weights: "
            f"{some(names)}. The main term's gradient cancels on its way to them, as it does where "
            "a router's top-1 weight is divided by itself."
        )
    if schedule.untested_rise > NOTED_RISE:
        found.append(
            f"The schedule peaks at step {schedule.peak_step:,}, {schedule.untested_rise:.3g}x "
            "higher than any run gets, so the limit for the job is lowered by that factor. To test "
            "the peak, raise confirm.steps past it."
        )
    if places := report.weights.outside:
        found.append(
            f"Weights that are in neither the model nor an optimizer get a gradient, and do "
            f"not train ({some(places)}). {_IF_MEANT}"
        )
    if report.squashed_twice:
        loss, source = report.squashed_twice
        said = f"`{loss}` takes logits and is given probabilities, which slows learning."
        found.append(warning_line(said, source))
    if (step := _at_its_floor(schedule, LOW_FLOOR, job_steps)) is not None:
        found.append(
            f"The schedule stays at {schedule.floor:.2g} of the peak learning rate after step "
            f"{step:,} of {job_steps:,}. Is it sized for this job?"
        )
    return found


def _at_its_floor(report: ScheduleReport, floor: float, job_steps: int) -> int | None:
    return _early(report.level_after, LEVEL_SHARE, job_steps) if report.floor <= floor else None


def _early(step: int | None, share_left: float, job_steps: int) -> int | None:
    return step if step is not None and job_steps - step >= share_left * job_steps else None


def _found(cause: str, finding: str, advice: str, **fields: Any) -> Diagnosis:
    return Diagnosis(
        cause=cause, finding=finding, advice=advice, fixable_by_settings=False, **fields
    )
