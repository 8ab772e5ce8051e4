"""`ss.train` and `stabsearch launch`: from a sweep's answer to the job that it tested."""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stabsearch.config.target import Request, Target
from stabsearch.core.attachment import Steering
from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import Settings, describe
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.driver import Folder, read_summary, recheck, stored_request
from stabsearch.guard.command import run_guarded
from stabsearch.judging.rewards import loss_says_nothing
from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream
from stabsearch.report.wording import subject
from stabsearch.result import Result
from stabsearch.runners.factory.workload import Workload
from stabsearch.runners.script.sandbox import filled_command, values_of
from stabsearch.runners.script.steering import steering_for
from stabsearch.store.definition import workload_changes
from stabsearch.store.journal import Journal

if TYPE_CHECKING:  # a script's launch imports no torch
    from stabsearch.guard.whole_job import OnStep

GRACE_SECONDS = 15.0
PRINT_SECONDS = 10.0


def train(
    result: Result | Folder, *, target: Target = None, on_step: "OnStep | None" = None
) -> Workload:
    """Train the whole job that a factory's sweep recommends, in this process, and return it.

    After a check that was no go, it is the job with the first fix. The job runs under the
    rewinding guard, and raises `TrainingBroke` if that gives up.

    Args:
        result: What `search` or `check` returned, or its folder.
        target: The factory again, for the folder of a sweep that was given it in memory.
        on_step: Called as `on_step(step, loss, workload)` after each sound step, to log or save.
    """
    if isinstance(result, Result):
        if result.folder is None or result.source == "study":
            raise StabsearchError("A study has no factory to train. Run `ss.search` on one.")
        target = target or result._factory
        result = result.folder
    journal = Journal(Path(result).expanduser(), writable=False)
    job = _job_of(journal)
    assert journal.plan
    if journal.plan.command:
        raise StabsearchError(
            f"This is a script's sweep. Run `stabsearch launch {journal.folder}`."
        )
    if journal.plan.ranks > 1:
        raise StabsearchError(
            "ss.train runs a factory in one process. Launch a job with `ranks` yourself, with the "
            f"settings in {journal.folder / 'recommended.yaml'}."
        )
    from stabsearch.guard.whole_job import train_job
    from stabsearch.runners.factory.loading import load_factory
    from stabsearch.runners.factory.precision import device_name, resolve_device

    request = stored_request(journal, target)
    device = resolve_device(request.config.device, 0)
    # Another device draws other random numbers, so its curves would show nothing.
    is_same_device = journal.facts.environment["device"] == device_name(device)
    _refuse_changes(journal, target, request, runs_again=is_same_device)
    if str(request.base_dir) not in sys.path:
        sys.path.append(str(request.base_dir))
    factory = target if callable(target) else load_factory(str(request.factory))
    job = replace(job, settings=job.settings.unmasked(request.secret_params))
    return train_job(factory, job, device, on_step, loss_says_nothing(journal.trials))


def launch(folder: Path, target: Target = None, command: Sequence[str] = ()) -> int:
    """Run the whole job, and give its exit code. `target` or `command` gives its secrets again."""
    journal = Journal(folder, writable=False)
    job = _job_of(journal)
    assert journal.plan
    if not journal.plan.command:
        return _launch_factory(folder, target, job)
    request = stored_request(journal, target, command)
    assert isinstance(request.factory, Command)
    _refuse_changes(journal, target, request, runs_again=True)
    _say(f"launching {request.label} with {subject(read_summary(folder), job.settings.to_dict())}.")
    if job.own and journal.plan.is_attached and job.settings.lr != job.own.lr:
        _say("the rate is changed only during each update, so the script's log shows its own.")
    job = replace(job, settings=job.settings.unmasked(request.secret_params))
    job = replace(job, seed=journal.plan.seed if job.is_rescue else 0)
    steering = Steering(options=dict(job.settings.cell.optimizer))
    if job.own:
        # A rescue's cure may rest on the order of data, which a script with no seed must keep.
        offset = 0 if job.is_rescue else None
        steering = replace(steering_for(job, request.factory.placeholders), seed_offset=offset)
    with tempfile.TemporaryDirectory(prefix="stabsearch-") as scratch:
        values = values_of(job)
        if "trial_dir" in request.factory.placeholders:
            output = _unused(request.base_dir, "output")
            output.mkdir()
            _say(f"its {{trial_dir}} is {output}.")
            values |= {"trial_dir": output.name}
        return run_guarded(
            filled_command(request.factory, values, Path(scratch)),
            steering,
            stream=LogStream(request.factory.loss_pattern, by_run=True),
            judge=LogJudge(),
            grace=GRACE_SECONDS,
            guard_options={},
            folder=request.base_dir,
        )


def _launch_factory(folder: Path, target: Target, job: TrialSpec) -> int:
    """A factory saves nothing itself, so its trained weights go into the sweep's folder."""
    from stabsearch.guard.guard import TrainingBroke
    from stabsearch.guard.whole_job import save_weights
    from stabsearch.logs.watch import BROKEN

    printed_at = 0.0

    def show(step: int, loss: float, workload: Workload) -> None:
        nonlocal printed_at
        if step == job.steps or time.monotonic() > printed_at + PRINT_SECONDS:
            printed_at = time.monotonic()
            print(f"step {step} loss {loss:.4g}", flush=True)

    _say(f"launching {job.steps:,} steps with {describe(job.settings.to_dict())}.")
    try:
        workload = train(folder, target=target, on_step=show)
    except TrainingBroke as broke:
        _say(str(broke))
        return BROKEN
    path = _unused(folder, "weights", ".pt")
    save_weights(workload, path)
    _say(f"the trained weights are in {path}.")
    return 0


def _unused(folder: Path, stem: str, suffix: str = "") -> Path:
    stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for each in stems if not os.path.lexists(path := folder / (each + suffix)))


def _job_of(journal: Journal) -> TrialSpec:
    summary = read_summary(journal.folder)
    if not summary.to_launch_or_fix:
        reason = summary.baseline.reason if summary.baseline else summary.reason
        raise StabsearchError(f"{journal.folder} recommends nothing to train. {reason}")
    assert journal.plan
    settings = Settings.from_dict(summary.to_launch_or_fix)
    steps = journal.plan.steps_of_job(settings.cell)
    return journal.plan.spec(settings, Kind.CONFIRM, steps, "the job")


def _refuse_changes(
    journal: Journal, target: Target, request: Request, *, runs_again: bool
) -> None:
    changes = "; ".join(workload_changes(journal, target, request))
    if not changes and runs_again:
        changes = recheck(journal, request) or ""
    if changes:
        raise StabsearchError(f"This is not the job that was tested: {changes}. Sweep it again.")


def _say(message: str) -> None:
    print(f"stabsearch: {message}", file=sys.stderr, flush=True)
