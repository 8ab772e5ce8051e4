"""The preflight of a script, which can only be watched from outside."""

from stabsearch.config.plan import Plan
from stabsearch.core.axes import AXES
from stabsearch.core.command import COMMAND_DEVICE
from stabsearch.core.errors import StabsearchError
from stabsearch.core.facts import Facts
from stabsearch.core.settings import PARAM_PREFIX, Settings, describe
from stabsearch.core.trial import Kind, TrialResult
from stabsearch.diagnosis.case import Probe
from stabsearch.judging.curves import Reading, margin_of_error, read
from stabsearch.sweep.preflight import SQUEEZED_PEAK, refuse_unrunnable, safest_cell

# No run learns at the first of these rates and none is unharmed by the last.
TINY, MODERATE, ABSURD = 1e-9, 1e-2, 1e3


def preflight_script(plan: Plan, probe: Probe) -> Facts:
    swept = {name: values for name, values in plan.mapped_axes.items() if len(values) > 1}
    cell = safest_cell(plan, plan.mapped_axes)
    absent = [name for name in ("lr", *AXES) if name not in plan.placeholders]
    make = plan.miniature if plan.budget_share else plan.spec

    def run(*settings: Settings) -> list[TrialResult]:
        return probe([make(each, Kind.PREFLIGHT, plan.trial_steps) for each in settings])

    tiny, absurd = run(cell.at(TINY), cell.at(ABSURD))
    if not tiny.is_evidence:
        raise refuse_unrunnable(cell.at(TINY), tiny, unswept=absent)
    if tiny.ended_early:
        raise StabsearchError(
            f"The script ended after {tiny.steps} steps, and a trial needs {plan.trial_steps}. "
            "Give it {job_steps} as its length, or lower trial_steps."
        )
    both_ran = tiny.outcome.survived and absurd.outcome.survived
    if plan.rates.is_swept and both_ran and _unmoved_by_rate(read(tiny), read(absurd)):
        raise StabsearchError(
            f"The script ignores lr: it trains alike at {TINY:g} and at {ABSURD:g}, so the map "
            "would be false. Make sure that the argument with {lr} reaches the optimizer, and "
            "that the script does not resume a checkpoint, whose rate would replace it."
        )
    base = cell.at(MODERATE)
    others = {name: [v for v in values if v != cell.axes()[name]] for name, values in swept.items()}
    results = run(base, *(base.changed({n: v[-1]}) for n, v in others.items())) if swept else []
    for name, result in zip(swept, results[1:], strict=True):
        rest = others[name][:-1]
        if _same(results[0], result) and all(
            _same(result, run(base.changed({name: v}))[0]) for v in rest
        ):
            raise StabsearchError(
                f"The script ignores {name.removeprefix(PARAM_PREFIX)}: its losses are the same "
                f"with {describe({name: others[name][-1]})}, so the map would be false. Make it "
                "use that argument, or list one value."
            )
    notes = []
    if absent:
        notes.append(
            "Not in the command, so left to the script, "
            f"and neither recommended nor judged: {', '.join(absent)}."
        )
    warmup = plan.stated_warmup
    if "warmup_steps" in absent:
        warmup = _logged_warmup(tiny, plan.trial_steps) or warmup
    if "warmup_steps" in absent and plan.budget_share and not warmup:
        notes.append(
            "If the script has a warmup, pass it as {warmup_steps}: runs that end inside it prove "
            "nothing."
        )
    elif "warmup_steps" in absent and not plan.budget_share:
        notes.append("If the script has a warmup, make trial_steps at least twice as long.")
    if plan.budget_share and "job_steps" not in plan.placeholders:
        notes.append(
            "The command has no {job_steps}, so short runs keep the long job's schedule, and "
            "end before it decays. The forecast is surer with it."
        )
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
