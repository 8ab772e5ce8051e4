"""One trial of a script that is passed its rate: read its printed loss, and stop it in time."""

import itertools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from stabsearch.core.command import COMMAND_DEVICE, MIN_LOSSES, Command
from stabsearch.core.trial import Kind, Outcome, TrialResult, TrialSpec
from stabsearch.processes.isolation import Protection, confined
from stabsearch.processes.job import Job
from stabsearch.runners.script.losses import LossReader, LossSources
from stabsearch.runners.script.optimizer import optimizer_environment, read_optimizer_report
from stabsearch.runners.script.output import Output
from stabsearch.runners.script.sandbox import sandbox_for

GRACE_SECONDS = 2.0
MIN_EVALUATION_SECONDS = 20.0
# The names that people give to a GAN's losses.
_COMPETING = re.compile(
    r"(?<![a-z])([dg]|gen|generator|disc?|discriminator|critic|adv)(?![a-z])|(?:err|loss)[dg]\b",
    re.I,
)
NO_LOSS = (
    "No loss was found in the script's output. Print it each step (`step 3 loss 2.31`), add "
    "ss.Guard to the loop, log it to TensorBoard in {trial_dir}, or set `loss_pattern` to a "
    "regular expression with a group named loss. Lightning needs its TQDMProgressBar, with the "
    "loss logged to it."
)


def run_script_trial(
    command: Command,
    directory: Path,
    spec: TrialSpec,
    on_step: Callable[[int], None],
    protection: Protection | None = None,
) -> TrialResult:
    started = time.monotonic()
    said = Output()
    with sandbox_for(command, directory, spec, protection or Protection()) as box:
        sources = LossSources(command, spec, box.scratch)
        environment = box.environment | optimizer_environment(spec, box.scratch)
        with Job(confined(box.argv), grace=GRACE_SECONDS, cwd=directory, env=environment) as job:
            _follow(job, spec, sources, said, on_step, started)
            exit_code = job.exit_code
        result = _result(sources.best, spec, exit_code, said)
        result.optimizers = read_optimizer_report(box.scratch)
        box.complete(result, said)
    if sources.unreadable and not sources.best.events:
        result.detail += f" It writes TensorBoard's event files. {sources.unreadable}"
    if result.outcome.survived and sources.evaluating.held_out:
        step, loss = sources.evaluating.held_out
        if 2 * step > result.steps:  # an earlier reading says little of where the run ended
            result.held_out_losses = [loss if math.isfinite(loss) else None]
    result.seconds = time.monotonic() - started
    training = result.steps * (result.step_seconds or 0.0)
    result.startup_seconds = max(0.0, result.seconds - training)
    return result


def _follow(
    job: Job,
    spec: TrialSpec,
    sources: LossSources,
    said: Output,
    on_step: Callable[[int], None],
    started: float,
) -> None:
    """Read the job until it ends, or until the trial has all that it needs."""
    advanced = started
    while True:
        # The wait for an evaluation is bounded, since a script may hang at its end.
        patience = max(MIN_EVALUATION_SECONDS, advanced - started)
        waits = spec.steps >= spec.job_steps and time.monotonic() < advanced + patience
        if sources.best.done and not (waits and sources.evaluating.may_yet_evaluate):
            return
        before = sources.best.step
        output = job.read()
        for _, chunk in output or []:
            said.feed(chunk)
            sources.feed(chunk)
        sources.read_files(has_ended=output is None)
        has_advanced = sources.best.step != before
        if has_advanced:
            advanced = time.monotonic()
        if has_advanced or sources.best.done:
            on_step(sources.best.step)
        if output is None:
            sources.close()
            return


def _result(
    reader: LossReader, spec: TrialSpec, exit_code: int | None, said: Output
) -> TrialResult:
    steps = sorted(reader.events)
    events = [reader.events[step] for step in steps]
    result = TrialResult(steps=min(reader.step, spec.steps), device=COMMAND_DEVICE)
    result.logged_steps = [reader.own_step(step) for step in steps]
    result.curves = {"loss": [], "grad_norm": []}
    for position, event in enumerate(events):
        for name in ("loss", "grad_norm"):
            if (value := getattr(event, name)) is not None:
                result.record(name, position, value)
    if spec.kind is Kind.PREFLIGHT:
        result.curves["lr"] = [event.lr for event in events if event.lr is not None]
    gap = median([b - a for a, b in itertools.pairwise(steps)] or [1])
    if len(reader.times) > 1:
        (first, began), *_, (last, ended) = reader.times.items()
        result.step_seconds = (ended - began) / (last - first) or None
    last_lines = said.last_lines
    result.warnings = said.warnings
    result.competing_losses = any(_COMPETING.search(name) for name in {e.loss_name for e in events})
    said.note_rewards(result)
    problem = None
    if alarm := reader.judge.finish():
        result.outcome = alarm.outcome
        result.detail = alarm.detail
        if alarm.outcome is Outcome.NONFINITE and alarm.step is not None:
            result.steps = max(1, min(reader.own_step(alarm.step), spec.steps))
    elif exit_code and not reader.done:
        said.note_failure(result, exit_code, has_trained=bool(result.losses))
    elif not result.losses:
        problem = f"Its output ended:\n{last_lines}\n{NO_LOSS}"
    elif len(result.losses) < MIN_LOSSES and reader.judge.losses > MIN_LOSSES * len(events):
        problem = (
            f"Only {len(events)} of the script's losses have a step number that could be read, too "
            f"few to judge. Its output ended:\n{last_lines}\nPrint the step with each loss, or set "
            "`loss_pattern` to a regular expression with groups named step and loss."
        )
    elif len(result.losses) < MIN_LOSSES:
        problem = (
            f"The script logged {len(result.losses)} losses in {reader.step} steps, too few to "
            "judge. Log more often, or raise trial_steps."
        )
    elif reader.step + gap >= spec.steps:
        result.steps = spec.steps
    else:
        # It may simply be a short job. The driver knows whether this was long enough.
        result.ended_early = True
        result.stopped_early = said.stopped_early
    if problem:
        result.outcome = Outcome.ERROR
        result.detail = problem.strip()
    result.counted_losses_as_steps = not reader.judge.has_steps
    return result
