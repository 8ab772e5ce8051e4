"""Have a worker audit a setting, and turn what would spoil its job into diagnoses."""

from collections.abc import Iterator
from dataclasses import replace

from stabsearch.config.plan import Plan
from stabsearch.core.experiment import Experiment
from stabsearch.core.settings import Cell, Settings, describe
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Kind, TrialResult
from stabsearch.core.worker_reports import Audit
from stabsearch.diagnosis.case import Probe, Scope
from stabsearch.diagnosis.causes import silent_faults
from stabsearch.diagnosis.causes.scope import axes_to_blame, params_of, scope_text

AUDIT_STEPS = 3


class Audits:
    """Each cell is audited once."""

    def __init__(self, plan: Plan, probe: Probe) -> None:
        self._plan = plan
        self._probe = probe
        self._results: dict[Cell, TrialResult] = {}

    def of(self, settings: Settings) -> tuple[list[Diagnosis], list[str]]:
        """The faults, each with the cells that it excludes; and the warnings."""
        result = self._result(settings)
        if not result.is_evidence:
            cell = describe(settings.cell.axes())
            return [], [f"Settings with {cell} were not audited: it ended in {result.outcome}."]
        if not (report := self._report(settings)):
            return [], []
        found = list(self._faults(settings, report))
        if not found:
            return [], silent_faults.warnings_of(report, self._plan.steps_of_job(settings.cell))
        for fault in found:
            fault.rules_out = scope = self._scope(settings, fault.cause)
            fault.fixable_by_settings = bool(scope)
            fault.advice = f"{scope_text(scope)} {fault.advice}"
        return found, []

    def untested_rise(self, settings: Settings) -> float:
        """The factor by which the schedule rises after the longest run."""
        report = self._report(settings)
        return report.schedule.untested_rise if report else 1.0

    def _report(self, settings: Settings) -> Audit | None:
        result = self._result(settings)
        return result.audit if result.outcome.survived else None

    def _result(self, settings: Settings) -> TrialResult:
        key = replace(settings.cell, max_grad_norm=None)
        if key not in self._results:
            spec = self._plan.spec(settings, Kind.PREFLIGHT, AUDIT_STEPS)
            # A run whose warmup is shortened gets to the peak too.
            steps = max(
                self._plan.confirm_length(settings.cell), self._plan.past_warmup(settings.cell)
            )
            experiment = Experiment(audit_for=steps)
            (result,) = self._probe([replace(spec, experiment=experiment)])
            self._results[key] = replace(result, crashed=False) if result.killed else result
        return self._results[key]

    def _faults(self, settings: Settings, report: Audit) -> Iterator[Diagnosis]:
        in_fp32 = (
            self._report(settings.changed({"precision": "fp32"})) if report.swallowed else None
        )
        found = [
            silent_faults.untrained_weights(report.weights),
            silent_faults.zeroed_gradients(report.weights),
            silent_faults.bad_schedule(report.schedule, self._plan.steps_of_job(settings.cell)),
            silent_faults.bad_target(report.bad_target),
            silent_faults.swallowed_overflow(report, in_fp32) if in_fp32 else None,
        ]
        return filter(None, found)

    def _scope(self, settings: Settings, cause: str) -> Scope:
        """The cell's values without which the fault goes away."""

        def any_is_sound(changes: list[Scope]) -> bool:
            return any(self._is_free_of(cause, settings.changed(change)) for change in changes)

        cell = settings.cell
        suspects = params_of(cell)
        if cause == "bad_schedule":
            suspects = {axis: own for axis, own in cell.axes().items() if axis != "precision"}
        certain = {"precision": cell.precision} if cause == "overflow" else {}
        return certain | axes_to_blame(self._plan, suspects, any_is_sound)

    def _is_free_of(self, cause: str, settings: Settings) -> bool:
        report = self._report(settings)
        return report is not None and all(f.cause != cause for f in self._faults(settings, report))
