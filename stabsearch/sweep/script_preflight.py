"""The preflight of a script that is passed its rate, and is watched from outside."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.core.axes import AXES
from stabsearch.core.command import COMMAND_DEVICE, MIN_LOSSES
from stabsearch.core.errors import StabsearchError
from stabsearch.core.experiment import Experiment
from stabsearch.core.facts import Facts
from stabsearch.core.settings import OPTIMIZER_PREFIX, PARAM_PREFIX, Settings, describe
from stabsearch.core.trial import Kind, TrialResult
from stabsearch.diagnosis.case import Probe
from stabsearch.judging.curves import Reading, margin_of_error, read
from stabsearch.sweep.optimizer_preflight import (
    refuse_idle_option,
    refuse_missing_options,
    rewritten_notes,
)
from stabsearch.sweep.preflight import SQUEEZED_PEAK, refuse_unrunnable, safest_cell

# No run learns at the first of these rates and none is unharmed by the last.
TINY, MODERATE, ABSURD = 1e-9, 1e-2, 1e3


def preflight_script(plan: Plan, probe: Probe) -> Facts:
    swept = {name: values for name, values in plan.mapped_axes.items() if len(values) > 1}
    cell = safest_cell(plan, plan.mapped_axes)
    absent = [name for name in ("lr", *AXES) if name not in plan.placeholders]
    steps = plan.trial_steps

    def run(*settings: Settings) -> list[TrialResult]:
        return probe([plan.run(each, Kind.PREFLIGHT, steps) for each in settings])

    (tiny,) = run(cell.at(TINY))
    shortest = MIN_LOSSES * _logging_gap(tiny)
    if plan.share and "trial_steps" not in plan.chosen and steps < shortest <= plan.job_steps:
        steps = shortest
        (tiny,) = run(cell.at(TINY))
    (absurd,) = run(cell.at(ABSURD)) if tiny.is_evidence else [tiny]
    if not tiny.is_evidence:
        raise refuse_unrunnable(cell.at(TINY), tiny, unswept=absent)
    if tiny.ended_early:
        raise StabsearchError(
            f"The script ended after {tiny.steps} steps, and a trial needs {steps}. "
            "Give it {job_steps} as its length, or lower trial_steps."
        )
    both_ran = tiny.outcome.survived and absurd.outcome.survived
    if plan.rates.is_swept and both_ran and _unmoved_by_rate(read(tiny), read(absurd)):
        raise StabsearchError(
            f"The script ignores lr: it trains alike at {TINY:g} and at {ABSURD:g}, so the map "
            "would be false. Make sure that the argument with {lr} reaches the optimizer, and "
            "that the script does not resume a checkpoint, whose rate would replace it."
        )
    optimizers = tiny.optimizers
    refuse_missing_options(plan, optimizers)
    refuse_idle_axes(swept, cell.at(MODERATE), run)
    notes = rewritten_notes(optimizers)
    if absent:
        notes.append(
            "Not in the command, so left to the script, "
            f"and neither recommended nor judged: {', '.join(absent)}."
        )
    warmup = plan.stated_warmup
    surveyed = None
    if "warmup_steps" in absent:
        warmup = _logged_warmup(tiny, steps) or warmup
    if "warmup_steps" in absent and plan.share and optimizers.classes and not warmup:
        surveyed = _surveyed_warmup(plan, probe, cell.at(MODERATE))
        warmup = surveyed or 0
    if "warmup_steps" in absent and plan.share and not warmup and surveyed is None:
        notes.append(
            "If the script has a warmup, pass it as {warmup_steps}: runs that end inside it prove "
            "nothing."
        )
    elif "warmup_steps" in absent and not plan.share:
        notes.append("If the script has a warmup, make trial_steps at least twice as long.")
    if tiny.counted_losses_as_steps:
        notes.append(
            "The log has no step numbers, so each loss was counted as one step. If it counts "
            "samples, pass {batch_size} to the script."
        )
    return Facts(
        environment={"device": COMMAND_DEVICE},
        own_scheduler=True,
        own_warmup=round(warmup * plan.job_steps if warmup < 1 else warmup),
        fixed_warmup=warmup >= 1 or (warmup > 0 and "job_steps" not in plan.placeholders),
        shortest_run=min(shortest, plan.job_steps),
        has_validation=tiny.held_out_loss is not None,
        step_seconds=tiny.step_seconds or 0.0,
        startup_seconds=tiny.startup_seconds,
        ignored=[*absent, "max_grad_norm"],
        notes=notes,
        launch={
            "style": "command",
            "argv": plan.command,
            "values": {"job_steps": plan.job_steps, "seed": 0},
        },
    )


def refuse_idle_axes(
    swept: dict[str, list[Any]], base: Settings, run: Callable[..., list[TrialResult]]
) -> None:
    cell = base.cell
    others = {name: [v for v in values if v != cell.axes()[name]] for name, values in swept.items()}
    results = run(base, *(base.changed({n: v[-1]}) for n, v in others.items())) if swept else []
    for name, result in zip(swept, results[1:], strict=True):
        rest = others[name][:-1]
        if _same(results[0], result) and all(
            _same(result, run(base.changed({name: v}))[0]) for v in rest
        ):
            if name.startswith(OPTIMIZER_PREFIX):
                raise refuse_idle_option(name, swept[name])
            raise StabsearchError(
                f"The script ignores {name.removeprefix(PARAM_PREFIX)}: its losses are the same "
                f"with {describe({name: others[name][-1]})}, so the map would be false. Make it "
                "use that argument, or list one value."
            )


def _surveyed_warmup(plan: Plan, probe: Probe, settings: Settings) -> int | None:
    """As seen from inside, where the script can be attached to."""
    spec = plan.spec(settings, Kind.PREFLIGHT, MIN_LOSSES)
    (result,) = probe([replace(spec, experiment=Experiment(survey=True))])
    return result.survey.warmup_steps if result.survey else None


def _logging_gap(result: TrialResult) -> int:
    """The steps between two losses in its log."""
    gaps = [later - earlier for earlier, later in pairwise(result.logged_steps)]
    return max(gaps, default=0)


def _logged_warmup(tiny: TrialResult, steps: int) -> float:
    """Where the logged rate is still on its way up: the step at which it will peak."""
    shares = [(lr or 0.0) / TINY for lr in tiny.curves.get("lr", [])]
    rising = len(shares) > 1 and shares[0] < max(shares) == shares[-1] < SQUEEZED_PEAK
    return steps / shares[-1] if rising else 0.0


def _same(one: TrialResult, other: TrialResult) -> bool:
    return one.outcome.survived and other.outcome.survived and one.losses == other.losses


def _unmoved_by_rate(tiny: Reading, absurd: Reading) -> bool:
    """Identical, or, where seeds differ, ending nearer each other than to where they began."""
    gap = abs(tiny.final - absurd.final)
    progress = min(tiny.first - tiny.final, absurd.first - absurd.final)
    return tiny == absurd or progress > max(3 * gap, margin_of_error(tiny.start_noise))
