"""Run a job, pass on what it prints and what it is sent, and stop it when its log shows a break."""

import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.logs.display import printable, step_unit
from stabsearch.logs.event_files import EventFiles, loader_class
from stabsearch.logs.events import Event
from stabsearch.logs.lines import EndlessLine
from stabsearch.logs.runs import Runs
from stabsearch.logs.stream import LogStream
from stabsearch.processes.job import STDERR, STDOUT, Output
from stabsearch.processes.reaper import JOB_SIGNALS
from stabsearch.processes.watched_job import WatchedJob

BROKEN = 86
_QUIET_SECONDS = 600
_POLL_SECONDS = 1.0
# More losses in a row that are not finite than a guarded job prints while it is rewound.
_MOST_NONFINITE = 100
_UNSEEN = "the job broke: the last {} losses that it printed were NaN or Inf."
_NO_LOSS = "no training loss was found, so the job {} guarded. Give --pattern or --tensorboard."


def watch_job(
    command: Sequence[str],
    stream: LogStream,
    judge: Runs,
    grace: float,
    tensorboard: Path | None,
    *,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    is_guarded: Callable[[], bool] = lambda: False,
    on_output: Callable[[bytes], None] = lambda chunk: None,
) -> int:
    """Run the job, and return its exit code, or 86 if it breaks.

    While it `is_guarded` from inside, only lasting NaN stops it.
    """
    follower = _Follower(stream, judge, tensorboard, is_guarded, on_output)
    job = WatchedJob(
        command, grace=grace, merge_output=_share_a_file(), cwd=folder, env=environment
    )
    with job, _signals_passed_to(job):
        try:
            finding = follower.follow(job)
        except Exception as error:  # a failure of ours is no reason to end someone's job
            say(f"the job is no longer guarded: {printable(f'{type(error).__name__}: {error}')}")
            finding = None
            for output in job.output():
                _pass_on(output)
        if finding:
            say(f"{finding} Stopping it." if job.exit_code is None else finding)
            for output in job.stop_and_drain():
                _pass_on(output)
            return BROKEN
        if job.dismiss():
            say("the job has ended, and the processes that it left behind run on.")
        return job.command_code or 0


class _Follower:
    """Judges a job as it runs. With event files, only messages are taken from its output."""

    def __init__(
        self,
        stream: LogStream,
        judge: Runs,
        tensorboard: Path | None,
        is_guarded: Callable[[], bool],
        on_output: Callable[[bytes], None],
    ) -> None:
        self._on_output = on_output
        self._is_guarded = is_guarded
        self._stream = stream
        self._judge = judge
        self._files = None
        self._logged = LogStream(by_run=True)
        if tensorboard:
            loader_class()  # a missing extra is reported before the job starts
            self._files = EventFiles(tensorboard, only_new=True)
        self._warned: set[str] = set()
        self._nonfinite = 0

    def follow(self, job: WatchedJob) -> str | None:
        """Pass on the job's output until it breaks or ends, and say how it broke if it did."""
        alarm = self._see_output(job)
        if not alarm and self._is_guarded():
            self._count_nonfinite(self._stream.close())
            return _UNSEEN.format(self._nonfinite) if self._nonfinite > 1 else None
        alarm = alarm or self._see_ending(job.command_code)
        if alarm:
            return _finding(alarm, self._judge)
        self._warn(ended=True)
        if not self._judge.losses:
            say(_NO_LOSS.format("was not"))
        return None

    def _see_output(self, job: WatchedJob) -> Alarm | None:
        warn_at = time.monotonic() + _QUIET_SECONDS
        poll_at = 0.0
        for output in job.output():
            _pass_on(output)
            is_guarded = self._is_guarded()
            for channel, chunk in output:
                self._on_output(chunk)
                with suppress(EndlessLine):  # no reason to end someone's job
                    events = self._stream.feed(chunk, channel)
                    if is_guarded:
                        self._count_nonfinite(events)
                    elif alarm := self._see_printed(events):
                        return alarm
            if self._nonfinite > _MOST_NONFINITE:
                return None
            if is_guarded:
                continue
            if time.monotonic() > poll_at:
                if alarm := self._see_logged(ended=False):
                    return alarm
                poll_at = time.monotonic() + _POLL_SECONDS
            self._warn(ended=False)
            if not self._judge.losses and time.monotonic() > warn_at:
                say(_NO_LOSS.format("is not yet"))
                warn_at = math.inf
        return None

    def _count_nonfinite(self, events: list[Event]) -> None:
        """Count such losses in a row. The guard misses them if their backward pass is skipped."""
        for loss in (event.loss for event in events if event.loss is not None):
            self._nonfinite = 0 if math.isfinite(loss) else self._nonfinite + 1

    def _see_ending(self, code: int | None) -> Alarm | None:
        alarm = self._see_logged(ended=True) or self._see_printed(self._stream.close())
        if alarm:
            return alarm
        ending = self._judge.finish()
        # A job that was cut short, as by pre-emption, had no chance to recover from a spike.
        return ending if ending and (code == 0 or ending.outcome is Outcome.NONFINITE) else None

    def _warn(self, *, ended: bool) -> None:
        concerns = self._judge.concerns(ended=ended)
        for key in sorted(concerns.keys() - self._warned):
            if concerns[key] not in self._judge.messages:  # which the job has printed itself
                say(f"warning: {printable(concerns[key]).rstrip('.')}.")
        self._warned = set(concerns)

    def _see_printed(self, events: list[Event]) -> Alarm | None:
        if self._files:
            events = [Event(signal=event.signal) for event in events if event.signal]
        return next(filter(None, map(self._judge.see, events)), None)

    def _see_logged(self, *, ended: bool) -> Alarm | None:
        records = self._files.read(ended=ended) if self._files else ()
        events = (event for record in records for event in self._logged.place([record]))
        return next(filter(None, map(self._judge.see, events)), None)


def _finding(alarm: Alarm, judge: Runs) -> str:
    run = judge.run_with(alarm)
    unit = step_unit(run.judge.has_steps)
    place = "" if alarm.step is None else f" at {unit} {alarm.step}"
    place += f" of run {printable(run.name)}" if run.name else ""
    return f"the job broke{place}: {printable(alarm.detail).rstrip('.')}."


def _share_a_file() -> bool:
    try:
        return os.path.sameopenfile(STDOUT, STDERR)
    except OSError:
        return False


def _pass_on(output: Output) -> None:
    for channel, chunk in output:
        rest = memoryview(chunk)
        with suppress(OSError):  # a reader that went away must not take the job with it
            while rest:
                try:
                    rest = rest[os.write(channel, rest) :]
                except BlockingIOError:
                    select.select([], [channel], [])


def say(message: str) -> None:
    _pass_on([(STDERR, f"\nstabsearch: {message}\n".encode())])


@contextmanager
def _signals_passed_to(job: WatchedJob) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            # These ask the command for something, and would kill its helpers.
            with suppress(OSError):
                os.kill(job.pid, number)
        else:
            job.send_signal(number)

    numbers = [getattr(signal, name) for name in JOB_SIGNALS]
    # Under nohup, a hang-up is meant to be ignored.
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
