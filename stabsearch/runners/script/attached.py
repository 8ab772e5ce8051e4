"""A trial of a script with the instrument inside it, as its worker sees it."""

import math
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from stabsearch.core.attachment import REFUSED, Survey
from stabsearch.core.command import Command
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.hook import attach
from stabsearch.judging.rewards import has_surrogate_loss
from stabsearch.processes.isolation import Protection, confined
from stabsearch.processes.job import Job
from stabsearch.runners.attached.order import ORDER, Order, Report
from stabsearch.runners.script.follower import Follower
from stabsearch.runners.script.import_server import ImportServer, portable
from stabsearch.runners.script.sandbox import Sandbox, sandbox_for
from stabsearch.runners.script.steering import steering_for

_ENTRY = "stabsearch.runners.attached.entry"
# A script may skip this share of its steps, and still be said to have trained.
SKIPPED_SHARE = 0.05


class AttachedRunner:
    """Runs a worker's trials. Once the script's imports are known, they are made only once more."""

    def __init__(self, command: Command, directory: Path, protection: Protection) -> None:
        self._command = command
        self._directory = directory
        self._protection = protection
        self._folder = tempfile.TemporaryDirectory(prefix="ss-", ignore_cleanup_errors=True)
        self._server: ImportServer | None = None
        self._can_fork = sys.platform == "linux"

    def __call__(self, spec: TrialSpec, on_step: Callable[[int], None]) -> TrialResult:
        own = spec.own
        precision = spec.settings.cell.precision
        if own and not ("precision" in self._command.placeholders or own.can_run_in(precision)):
            detail = f"The script trains in {own.precision}, and cannot be run in {precision}."
            return TrialResult(outcome=Outcome.ERROR, detail=detail)
        forks = self._can_fork and spec.libraries is not None
        result = self._run(spec, on_step, forks=forks)
        if forks and not result.is_evidence and result.steps <= 1:
            # A library may not survive a fork.
            result = self._run(spec, on_step, forks=False)
            self._can_fork = not result.is_evidence
        return result

    def _run(self, spec: TrialSpec, on_step: Callable[[int], None], *, forks: bool) -> TrialResult:
        scratch = Path(self._folder.name, "trial")
        with sandbox_for(self._command, self._directory, spec, self._protection, scratch) as box:
            reports = scratch / "reports"
            reports.mkdir()
            steering = steering_for(spec, self._command.placeholders)
            order = Order(spec=replace(spec, libraries=None), steering=steering)
            (reports / ORDER).write_bytes(pickle.dumps(order))
            if forks and spec.libraries and not self._server:
                self._server = ImportServer(spec.libraries, box)
            began = time.monotonic()
            follower = Follower(reports, spec, self._command.loss_pattern, on_step)
            with self._started(box, reports, forks=forks) as job:
                follower.follow(job)
                exit_code = job.exit_code
            result = _result_of(follower, spec, exit_code, began)
            if follower.reports and not forks:
                result.libraries = portable(follower.reports[0], box)
            box.complete(result, follower.said)
        return result

    def _started(self, box: Sandbox, reports: Path, *, forks: bool) -> Job:
        environment = box.environment | {
            attach.ENTRY_VARIABLE: _ENTRY,
            attach.FOLDER_VARIABLE: str(reports),
        }
        if forks and self._server and self._server.is_ready:
            return self._server.start(box.argv, environment)
        return Job(confined(box.argv), grace=0, cwd=box.directory, env=environment)


def _result_of(
    follower: Follower, spec: TrialSpec, exit_code: int | None, began: float
) -> TrialResult:
    reports = follower.reports
    said = follower.said
    is_survey = bool(spec.experiment and spec.experiment.survey)
    if follower.refusal and not exit_code:
        return TrialResult(outcome=Outcome.ERROR, detail=follower.refusal, message=REFUSED)
    result = _merged(reports) if reports else TrialResult(steps=follower.step)
    has_exited = not reports or any(report.has_exited for report in reports)
    if has_exited and result.outcome is Outcome.STABLE and not result.survey:
        _note_exit(result, follower, spec, exit_code)
    result.device = spec.own.environment["device"] if spec.own else ""
    result.warnings = said.warnings
    said.note_rewards(result)
    has_held_out = result.outcome.survived and not (is_survey or has_surrogate_loss(result))
    if has_held_out and follower.held_out is not None:
        result.held_out_losses = [follower.held_out if math.isfinite(follower.held_out) else None]
    if result.held_out_losses and spec.validation:
        result.extra_steps += spec.validation[0] / 3
    result.seconds = time.monotonic() - began
    result.startup_seconds = max(0.0, result.seconds - result.steps * (result.step_seconds or 0.0))
    if result.survey:
        result.survey = _completed(result.survey, follower, exit_code)
    return result


def _completed(survey: Survey, follower: Follower, exit_code: int | None) -> Survey:
    """Add what shows only from outside: a printed held-out loss, and how the loop ended."""
    if survey.longest_wait > 0 and follower.held_out is not None:
        survey = replace(survey, evaluates=True)
    was_cut_short = exit_code or follower.said.stopped_early or follower.ended_on_nans
    if was_cut_short and survey.length_source == "its loop":
        # Its schedule was seen only as far as it got.
        schedule = replace(survey.schedule, spent_after=None, level_after=None)
        survey = replace(survey, job_steps=None, schedule=schedule)
    return survey


def _merged(reports: list[Report]) -> TrialResult:
    """The earliest failure of any rank; or else the first rank's result, with the mean loss."""
    ended = [report for report in reports if report.result.outcome is not Outcome.STABLE]
    if ended:
        first = min(ended, key=_lateness)
        if first.world_size > 1 and len(ended) < first.world_size:
            first.result.rank = first.rank
        return first.result
    result = reports[0].result
    if len(reports) > 1 and result.losses:
        curves = zip(*(report.result.losses for report in reports), strict=False)
        result.curves["loss"] = [fmean(losses) for losses in curves]
    return result


def _lateness(report: Report) -> tuple[int, bool, bool]:
    """Order the ranks' failures. A bad loss reaches other ranks as bad gradients or an error."""
    result = report.result
    return result.steps, not result.outcome.failed, result.phase == "backward"


def _note_exit(
    result: TrialResult, follower: Follower, spec: TrialSpec, exit_code: int | None
) -> None:
    said = follower.said
    own_steps = (spec.own and spec.own.job_steps) or spec.job_steps
    is_short = 0 < result.steps < min(spec.steps, (1 - SKIPPED_SHARE) * own_steps)
    # One that raised says why, and its message may hold the word.
    if is_short and follower.ended_on_nans and not said.exception[0]:
        result.outcome = Outcome.NONFINITE
        result.phase = "loss"
        result.where = "the loss"
        result.steps += 1
        result.detail = "NaN or Inf in the loss: the script took no update from there to its end"
    elif exit_code:
        said.note_failure(result, exit_code, has_trained=result.steps > 0)
    elif not result.losses:
        result.outcome = Outcome.ERROR
        result.detail = f"The script ended without a step. Its output ended:\n{said.last_lines}"
    else:
        # It may simply be a short job. The driver knows whether this was long enough.
        result.ended_early = True
        result.stopped_early = said.stopped_early
