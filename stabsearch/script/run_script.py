"""One trial of an unchanged script: read its loss as it prints, and stop it in time."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from stabsearch.core.command import COMMAND_DEVICE, Command
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.logs.events import Event
from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream
from stabsearch.processes.job import Job
from stabsearch.script.environment import TRIAL_FILE, trial_environment

GRACE_SECONDS = 2.0
TAIL_BYTES = 4000
MIN_LOSSES = 4
NO_LOSS = (
    "No loss was found in the script's output. Print it each step (`step 3 loss 2.31`), add "
    "ss.Guard to the loop, or set `loss_pattern` to a regular expression with a group named loss. "
    "Lightning needs its TQDMProgressBar, with the loss logged to it."
)


class _Reader:
    """The losses of one source, up to the trial's length."""

    def __init__(self, length: int, stream: LogStream) -> None:
        self.stream, self.judge = stream, LogJudge()
        self.events: dict[int, Event] = {}
        self.times: dict[int, float] = {}
        self._length = length
        self._offset: int | None = None

    @property
    def step(self) -> int:
        return max(self.events, default=0)

    @property
    def done(self) -> bool:
        return self.judge.alarm is not None or self.step >= self._length

    def own_step(self, logged: int) -> int:
        return logged - (self._offset or 0)

    def see(self, events: list[Event]) -> None:
        for event in itertools.takewhile(lambda _: not self.done, events):
            self.judge.see(event)
            if event.loss is not None and self.judge.step is not None:
                if self._offset is None:
                    # A script may count from 0, or from the checkpoint that it resumes.
                    resumed = self.judge.step > self._length
                    self._offset = self.judge.step - 1 if resumed or not self.judge.step else 0
                self.events[self.own_step(self.judge.step)] = event
                self.times.setdefault(self.step, time.monotonic())


def run_script_trial(
    command: Command, directory: Path, spec: TrialSpec, on_step: Callable[[int], None]
) -> TrialResult:
    started, settings = time.monotonic(), spec.settings.to_dict()
    values = settings | settings["params"] | {"seed": spec.seed, "job_steps": spec.job_steps}
    batch_size = settings["batch_size"] if "batch_size" in command.placeholders else None
    printed = _Reader(spec.steps, LogStream(command.loss_pattern, batch_size))
    reported = _Reader(spec.steps, LogStream())
    reader, tail, position = printed, b"", 0
    with tempfile.TemporaryDirectory(prefix="stabsearch-", ignore_cleanup_errors=True) as scratch:
        trial_file = Path(scratch, TRIAL_FILE)
        trial_file.touch()
        argv = command.filled(values | {"trial_dir": Path(scratch, "trial")})
        Path(scratch, "trial").mkdir()
        environment = trial_environment(Path(scratch))
        with Job(argv, grace=GRACE_SECONDS, cwd=directory, env=environment) as job:
            output: list[tuple[int, bytes]] | None = []
            while output is not None and not reader.done:
                before, output = reader.step, job.read()
                for _, chunk in output or []:
                    tail = (tail + chunk)[-TAIL_BYTES:]
                    printed.see(printed.stream.feed(chunk))
                with trial_file.open("rb") as file:
                    file.seek(position)
                    reported.see(reported.stream.feed(file.read()))
                    position = file.tell()
                # A Guard's raw values are better than anything that is printed.
                reader = reported if reported.events else printed
                if reader.step > before:
                    on_step(reader.step)
            if output is None:
                reader.see(reader.stream.close())
            exit_code = job.exit_code
    result = _result(reader, spec, exit_code, tail.decode(errors="replace"))
    result.seconds = time.monotonic() - started
    return result


def _result(reader: _Reader, spec: TrialSpec, exit_code: int | None, tail: str) -> TrialResult:
    steps = sorted(reader.events)
    events = [reader.events[step] for step in steps]
    result = TrialResult(steps=min(reader.step, spec.steps), device=COMMAND_DEVICE)
    for name in ("loss", "grad_norm"):
        values = [getattr(event, name) for event in events]
        result.curves[name] = [v if v is not None and math.isfinite(v) else None for v in values]
    gap = median([b - a for a, b in itertools.pairwise(steps)] or [1])
    if len(reader.times) > 1:
        (first, began), *_, (last, ended) = reader.times.items()
        result.step_seconds = (ended - began) / (last - first) or None
    last_lines = "\n".join(line for line in tail.splitlines()[-12:] if line.strip())
    problem = None
    if alarm := reader.judge.finish():
        result.outcome, result.detail = alarm.outcome, alarm.detail
        if alarm.outcome is Outcome.NONFINITE and alarm.step is not None:
            result.steps = max(1, min(reader.own_step(alarm.step), spec.steps))
    elif exit_code and not reader.done:
        problem = f"The script exited with code {exit_code}:\n{last_lines}"
    elif not result.losses:
        problem = f"Its output ended:\n{last_lines}\n{NO_LOSS}"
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
    if problem:
        result.outcome, result.detail = Outcome.ERROR, problem.strip()
    result.counted_losses_as_steps = not reader.judge.has_steps
    return result
