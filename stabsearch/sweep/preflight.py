"""Refuse a factory that would give a false map, before the search spends anything on it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from stabsearch.config.plan import Plan, safest
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import PARAM_PREFIX, Settings, describe
from stabsearch.core.trial import Kind, Outcome, TrialResult
from stabsearch.sweep.runner import Runner

REHEARSAL_STEPS = 3
GENTLE_RATE = 1e-5
# A param that leaves the numbers alone is still an axis if it changes the speed this much.
SPEED_EFFECT = 1.3

_FIXES = {
    "lr": "Build the optimizer with `lr=trial.lr`. If you load its state from a checkpoint, that "
    "overwrites the rate: set each group's 'lr' (and 'initial_lr') again afterwards.",
    "warmup_steps": "Pass `trial.warmup_steps` to your scheduler, or leave `scheduler` out for a "
    "linear warmup. A job whose `start_step` is past its warmup has none. Or list one value.",
    "batch_size": "Build your loader with `batch_size=trial.batch_size`, or pass samples as "
    "`data`, with more of them than one batch. Or list one value.",
}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What the preflight learnt about the workload."""

    environment: dict[str, str] = field(default_factory=dict)
    optimizer: str = ""
    own_scheduler: bool = False
    # Axes that the workload does not follow, so that no fix is sought on them.
    ignored: list[str] = field(default_factory=list)
    # Precisions that failed within a few steps at a tiny rate: the search settles these first.
    suspect_precisions: list[str] = field(default_factory=list)
    loader_batch_size: int | None = None
    # How to write a recommendation for the user's framework: see report/launch.py.
    launch: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def on_cpu(self) -> bool:
        return self.environment.get("device", "cpu") == "cpu"


def preflight(runner: Runner) -> Facts:
    plan = runner.plan
    runner.begin("Checking the factory")
    axes = _axes_in_use(plan)
    first = {name: values[0] for name, values in axes.items()}
    cell = plan.cell_at(first | {"precision": safest(axes["precision"])})
    base = cell.at(GENTLE_RATE)
    variants = [
        base.changed({name: value})
        for name, values in axes.items()
        for value in (values if name == "precision" else values[-1:])
    ]
    rehearsals = _Rehearsals(runner)
    rehearsals.run([base, base.changed({"lr": 2 * GENTLE_RATE}), *variants])
    base = next((each for each in [base, *variants] if rehearsals.findings(each)), base)
    seen = rehearsals.findings(base)
    if not seen:
        raise refuse_unrunnable(base, rehearsals.results[base])
    if seen["shared_weights"]:
        raise StabsearchError(
            f"Trials would share trained weights ({seen['shared_weights'][0]}), so each would "
            "start where the last one ended. Build the model inside the factory, or "
            "`copy.deepcopy` the one that you load once."
        )
    if seen["own_scheduler"] and cell.warmup_start:
        raise StabsearchError(
            "warmup_start has no effect, since the workload's own scheduler owns the warmup. "
            "Leave it out, or make the starting rate one of the factory's params."
        )
    ignored = [name for name in _FIXES if rehearsals.ignores(base, name, axes.get(name, []))]
    ignored += rehearsals.idle_params(base, axes)
    for name in ignored:
        swept = plan.rates.is_swept if name == "lr" else name in plan.chosen and len(axes[name]) > 1
        if swept:
            fix = _FIXES.get(name, "Use the argument in the factory, or list one value.")
            raise StabsearchError(
                f"The factory ignores {name}: changing it changed nothing, so the map would be "
                f"false. {fix}"
            )
    screened = {name: base.changed({"precision": name}) for name in axes["precision"]}
    rehearsals.run(list(screened.values()))
    return Facts(
        environment=seen["environment"],
        optimizer=seen["optimizer"],
        own_scheduler=seen["own_scheduler"],
        ignored=ignored,
        suspect_precisions=[
            name for name, each in screened.items() if not rehearsals.results[each].outcome.survived
        ],
        loader_batch_size=seen.get("batch_size") if "batch_size" in ignored else None,
        launch=seen["launch"],
        notes=_notes(ignored),
    )


def drop_ignored_axes(plan: Plan, facts: Facts) -> Plan:
    """Drop the default values of axes that the workload does not follow."""
    baseline = plan.baseline
    if "warmup_steps" in facts.ignored and "warmup_steps" not in plan.chosen:
        plan = plan.with_axis("warmup_steps", [baseline.cell.warmup_steps if baseline else 0])
    if facts.loader_batch_size and "batch_size" not in plan.chosen:
        plan = plan.with_axis("batch_size", [facts.loader_batch_size])
        if baseline:
            plan = replace(plan, baseline=baseline.changed({"batch_size": facts.loader_batch_size}))
    return plan


def _axes_in_use(plan: Plan) -> dict[str, list[Any]]:
    if plan.check and plan.baseline:
        return {name: [value] for name, value in plan.baseline.cell.axes().items()}
    axes = dict(plan.axes)
    for name, value in plan.baseline.cell.axes().items() if plan.baseline else ():
        if name == "precision" and value not in axes[name]:
            axes[name] = [*axes[name], value]
    return axes


def refuse_unrunnable(base: Settings, result: TrialResult) -> StabsearchError:
    problem = {Outcome.OOM: "ran out of memory", Outcome.TIMEOUT: "hung"}.get(result.outcome)
    return StabsearchError(
        f"The workload {problem or 'failed'} in the preflight ({describe(base.to_dict())}):\n"
        f"{result.detail}"
    )


def _notes(ignored: list[str]) -> list[str]:
    reasons = {
        "lr": "The factory sets its own rate, whatever lr says.",
        "warmup_steps": "The workload's schedule ignores warmup_steps, so warmup was not swept.",
        "batch_size": "The workload's batches keep their own size, whatever batch_size says.",
    }
    return [reasons[name] for name in ignored if name in reasons]


class _Rehearsals:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.results: dict[Settings, TrialResult] = {}

    def run(self, settings: list[Settings]) -> None:
        new = [each for each in dict.fromkeys(settings) if each not in self.results]
        self.results.update(zip(new, self._probe(new, REHEARSAL_STEPS), strict=True))

    def findings(self, settings: Settings) -> dict[str, Any] | None:
        """None where the rehearsal did not get to its end."""
        self.run([settings])
        findings = self.results[settings].findings
        return findings if "rates" in findings else None

    def ignores(self, base: Settings, name: str, values: list[Any]) -> bool:
        current = base.to_dict()[name]
        other = next((value for value in reversed(values) if value != current), 2 * current or 5)
        mine, theirs = self.findings(base), self.findings(base.changed({name: other}))
        if not mine or not theirs:
            return False
        if name == "batch_size":
            return bool(mine.get("shapes") and mine["shapes"] == theirs.get("shapes"))
        return bool(mine["rates"] == theirs["rates"])

    def idle_params(self, base: Settings, axes: dict[str, list[Any]]) -> list[str]:
        unread = (self.findings(base) or {}).get("unread_params", [])
        return [
            name
            for name, values in axes.items()
            if name.startswith(PARAM_PREFIX)
            and len(values) > 1
            and (name.removeprefix(PARAM_PREFIX) in unread or self._is_idle(base, name, values))
        ]

    def _is_idle(self, base: Settings, name: str, values: list[Any]) -> bool:
        variants = [base.changed({name: value}) for value in values]
        for variant in reversed(variants):
            if not _alike([self.findings(base), self.findings(variant)]):
                return False
        # It may act only later, or at a real rate. Before refusing, give it a whole trial.
        low, high = self._runner.plan.rates.bounds
        change = {"lr": min(max(1e-3, low), high)}
        ends = [variants[0].changed(change), variants[-1].changed(change)]
        results = self._probe(ends, self._runner.plan.trial_steps)
        speeds = [result.step_seconds or 1.0 for result in results]
        same_speed = abs(math.log(speeds[0] / speeds[1])) < math.log(SPEED_EFFECT)
        return same_speed and _alike([result.findings for result in results])

    def _probe(self, settings: list[Settings], steps: int) -> list[TrialResult]:
        return self._runner.probe([self._runner.spec(s, Kind.PREFLIGHT, steps) for s in settings])


def _alike(findings: list[dict[str, Any] | None]) -> bool:
    behaviours = {(each or {}).get("behaviour") for each in findings}
    return len(behaviours) == 1 and None not in behaviours
