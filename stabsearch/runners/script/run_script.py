"""One trial of a script that is passed its rate: read its printed loss, and stop it in time."""

import itertools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from stabsearch.core.command import COMMAND_DEVICE, MIN_LOSSES, Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Kind, Outcome, TrialResult, TrialSpec
from stabsearch.logs.event_files import EventFiles
from stabsearch.logs.events import Event
from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream
from stabsearch.processes.isolation import Protection, confined
from stabsearch.processes.job import Job
from stabsearch.runners.script.environment import TRIAL_FILE
from stabsearch.runners.script.optimizer import optimizer_environment, read_optimizer_report
from stabsearch.runners.script.output import Output
from stabsearch.runners.script.sandbox import sandbox_for

GRACE_SECONDS = 2.0
MIN_EVALUATION_SECONDS = 20.0
# A script has resumed when its first loss comes later than this many of its logging intervals.
RESUMED_GAPS = 3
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


class _Reader:
    """The losses of one source, up to the trial's length."""

    def __init__(self, length: int, stream: LogStream) -> None:
        self.stream = stream
        self.judge = LogJudge(is_trial=True)
        # By the step that the script logged.
        self.events: dict[int, Event] = {}
        self.times: dict[int, float] = {}
        self._length = length
        # The last held-out loss, with the step that had been reached by then.
        self.held_out: tuple[int, float] | None = None
        self._went_on = False

    @property
    def step(self) -> int:
        return self.own_step(max(self.events)) if self.events else 0

    @property
    def done(self) -> bool:
        return self.judge.alarm is not None or (self.step >= self._length and len(self.events) > 1)

    @property
    def may_yet_evaluate(self) -> bool:
        """A job that has taken its last step may be about to print its held-out loss."""
        evaluated = self.held_out is not None and self.held_out[0] >= self._length
        return not (self.judge.alarm or self._went_on or evaluated)

    def own_step(self, logged: int) -> int:
        """A script may count from 0, or from the checkpoint that it resumes."""
        first, *second = [*itertools.islice(self.events, 2)] or [1]
        if first == 0:
            return logged + 1
        gap = max(1, second[0] - first) if second else 1
        resumed = first > (RESUMED_GAPS * gap if second else self._length)
        return logged - (first - gap) * resumed

    def see(self, events: list[Event]) -> None:
        for event in events:
            if not self.done:
                self.judge.see(event)
                if event.loss is not None and self.judge.step is not None:
                    if self.judge.losses == 1:  # what came before was a line of settings
                        self.events = {}
                        self.times = {}
                    self.events[self.judge.step] = event
                    self.times.setdefault(self.judge.step, time.monotonic())
            elif event.validation_loss is None and event.loss is not None:
                # A script that counts from 0 may take one step more.
                self._went_on |= event.step is None or event.step > max(self.events, default=0) + 1
            if event.validation_loss is not None and not self._went_on:
                self.held_out = self.step, event.validation_loss


def run_script_trial(
    command: Command,
    directory: Path,
    spec: TrialSpec,
    on_step: Callable[[int], None],
    protection: Protection | None = None,
) -> TrialResult:
    started = time.monotonic()
    batch_size = spec.settings.cell.batch_size if "batch_size" in command.placeholders else None
    printed = _Reader(spec.steps, LogStream(command.loss_pattern, batch_size))
    reported = _Reader(spec.steps, LogStream())
    logged = _Reader(spec.steps, LogStream())
    unreadable = None
    reader = printed
    said = Output()
    position = 0
    with sandbox_for(command, directory, spec, protection or Protection()) as box:
        trial_file = box.scratch / TRIAL_FILE
        event_files = EventFiles(box.scratch / "trial")
        environment = box.environment | optimizer_environment(spec, box.scratch)
        with Job(confined(box.argv), grace=GRACE_SECONDS, cwd=directory, env=environment) as job:
            output: list[tuple[int, bytes]] | None = []
            advanced = started
            while output is not None:
                # The wait for an evaluation is bounded, since a script may hang at its end.
                patience = max(MIN_EVALUATION_SECONDS, advanced - started)
                waits = spec.steps >= spec.job_steps and time.monotonic() < advanced + patience
                if reader.done and not (
                    waits and (logged if reader is logged else printed).may_yet_evaluate
                ):
                    break
                before = reader.step
                output = job.read()
                for _, chunk in output or []:
                    said.feed(chunk)
                    printed.see(printed.stream.feed(chunk))
                with trial_file.open("rb") as file:
                    file.seek(position)
                    reported.see(reported.stream.feed(file.read()))
                    position = file.tell()
                if not (reported.events or printed.events):
                    try:
                        records = list(event_files.read(ended=output is None))
                        logged.see(logged.stream.place(records))
                    except StabsearchError as error:
                        unreadable = error
                # A Guard's raw values are better than anything that is printed.
                reader = next((r for r in (reported, printed, logged) if r.events), printed)
                if reader.step != before:
                    advanced = time.monotonic()
                if reader.step != before or reader.done:
                    on_step(reader.step)
            if output is None:
                for each in (printed, reported):
                    each.see(each.stream.close())
            exit_code = job.exit_code
        result = _result(reader, spec, exit_code, said)
        result.optimizers = read_optimizer_report(box.scratch)
        box.complete(result, said)
    if unreadable and not reader.events:
        result.detail += f" It writes TensorBoard's event files. {unreadable}"
    evaluated = logged if reader is logged else printed
    # An earlier reading says little of where the run ended.
    step, loss = evaluated.held_out or (0, math.nan)
    if result.outcome.survived and evaluated.held_out and 2 * step > result.steps:
        result.held_out_losses = [loss if math.isfinite(loss) else None]
    result.seconds = time.monotonic() - started
    training = result.steps * (result.step_seconds or 0.0)
    result.startup_seconds = max(0.0, result.seconds - training)
    return result


def _result(reader: _Reader, spec: TrialSpec, exit_code: int | None, said: Output) -> TrialResult:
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
        result.outcome, result.detail = Outcome.ERROR, problem.strip()
    result.counted_losses_as_steps = not reader.judge.has_steps
    return result
