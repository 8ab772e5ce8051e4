"""The preflight of a script that is attached to. Its own settings are read from inside."""

from dataclasses import replace

from stabsearch.config.plan import Plan
from stabsearch.config.target import Request
from stabsearch.core.attachment import REFUSED, Survey
from stabsearch.core.axes import AXES
from stabsearch.core.errors import StabsearchError
from stabsearch.core.experiment import Experiment
from stabsearch.core.facts import Facts
from stabsearch.core.settings import OPTIMIZER_PREFIX, PARAM_PREFIX, PRECISIONS, Settings
from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.diagnosis.case import Probe
from stabsearch.mapping.space import usual_limit
from stabsearch.sweep.optimizer_preflight import refuse_missing_options, rewritten_notes
from stabsearch.sweep.pool import Pool
from stabsearch.sweep.preflight import refuse_unrunnable, safest_cell
from stabsearch.sweep.script_preflight import refuse_idle_axes

# The steps in which another value of an axis must show, and at least the rate for that.
SHOWING_STEPS = 20
# The limit of an optimizer that we know nothing of is first looked for this far above its own rate.
OWN_RATE_TO_LIMIT = 8
_KNOWN_OPTIMIZERS = ("SGD", "Adam")


def survey_spec(plan: Plan) -> TrialSpec:
    cell = safest_cell(plan, plan.mapped_axes)
    spec = plan.spec(cell.at(1.0), Kind.PREFLIGHT, 1)
    race = plan.spec(spec.settings, Kind.LONGER, 1, "race")
    return replace(spec, seed=race.seed, own=None, experiment=Experiment(survey=True))


def take_survey(plan: Plan, request: Request, pool: Pool) -> Survey:
    spec = survey_spec(plan)
    config = request.config
    if not (config.job_steps or config.job_samples or "job_steps" in plan.placeholders):
        spec = replace(spec, job_steps=0)
    result = pool.run_uncounted(spec)
    if result.message == REFUSED:
        raise StabsearchError(result.detail)
    if result.survey is None:
        unswept = [name for name in ("lr", *AXES) if name not in plan.placeholders]
        raise refuse_unrunnable(spec.settings, result, unswept)
    return result.survey


def preflight_attached(plan: Plan, probe: Probe) -> Facts:
    own = plan.own
    passed = plan.placeholders
    assert own
    refuse_missing_options(plan, own.optimizers)
    swept = {
        name: values
        for name, values in plan.mapped_axes.items()
        if len(values) > 1
        if name.removeprefix(PARAM_PREFIX) in passed or name.startswith(OPTIMIZER_PREFIX)
    }
    optimizer = own.optimizers.classes[0]
    to_peak = own.peak_ratio
    is_known = any(name in optimizer for name in _KNOWN_OPTIMIZERS)
    expected_limit = usual_limit(optimizer) / to_peak if is_known else OWN_RATE_TO_LIMIT * own.lr

    def run(*settings: Settings) -> list[TrialResult]:
        steps = min(SHOWING_STEPS, plan.job_steps)
        return probe([plan.run(each, Kind.PREFLIGHT, steps) for each in settings])

    cell = safest_cell(plan, plan.mapped_axes)
    refuse_idle_axes(swept, cell.at(expected_limit / OWN_RATE_TO_LIMIT), run)
    precisions = [name for name in PRECISIONS if own.can_run_in(name)]
    is_settable = {"batch_size": False, "precision": len(precisions) > 1}
    return Facts(
        environment=own.environment,
        optimizer=optimizer,
        own_scheduler=True,
        ignored=[name for name in is_settable if not (is_settable[name] or name in passed)],
        data_size=own.steps_per_epoch and own.steps_per_epoch * cell.batch_size,
        pretrained=own.pretrained,
        has_validation=own.evaluates,
        peak_share=own.schedule.peak_share,
        schedule=own.schedule.shape,
        normalised=own.normalised,
        shrinkage=own.shrinkage * to_peak,
        expected_limit=expected_limit,
        precisions=None if "precision" in passed else precisions,
        step_seconds=own.step_seconds,
        startup_seconds=own.start_seconds,
        notes=[*_length_notes(plan, own), *rewritten_notes(own.optimizers)],
        launch={
            "style": "attached",
            "argv": plan.command,
            "values": {"job_steps": plan.job_steps, "seed": 0},
            "own": {"lr": own.lr, "warmup_steps": own.warmup_steps, "precision": own.precision},
        },
    )


def _length_notes(plan: Plan, own: Survey) -> list[str]:
    if own.job_steps is None or "job_steps" in plan.placeholders:
        if plan.share:
            return []
        return [f"The answer is for {plan.job_steps:,} steps. For another length, set job_steps."]
    if own.job_steps == plan.job_steps:
        if not own.length_is_named:
            return []
        return [
            f"The job is taken to have {own.job_steps:,} steps, by {own.length_source}. If that is "
            "wrong, set job_steps."
        ]
    return [
        f"The answer is for {plan.job_steps:,} steps, and the script has {own.job_steps:,}, by "
        f"{own.length_source}."
    ]
