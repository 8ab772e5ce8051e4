"""Run a job, pass on what it prints and what it is sent, and stop it when its log shows a break."""

import os
import select
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stabsearch.core.trial import Outcome
from stabsearch.judging.run_monitor import Alarm
from stabsearch.logs.display import printable
from stabsearch.logs.health import LogJudge
from stabsearch.logs.lines import EndlessLine
from stabsearch.logs.stream import LogStream
from stabsearch.processes.job import STDERR, STDOUT, Job, Output
from stabsearch.processes.reaper import JOB_SIGNALS

BROKEN = 86
_QUIET_SECONDS = 600
_NO_LOSS = "no training loss was found in the job's output, so it {} guarded. Give --pattern."


def watch_job(command: Sequence[str], stream: LogStream, judge: LogJudge, grace: float) -> int:
    """The job's exit code, or 86."""
    job = Job(command, grace=grace, merge_output=_share_a_file(), inherit_stdin=True)
    with job, _signals_passed_to(job):
        if alarm := _follow(job, stream, judge):
            _say(f"{_finding(alarm, judge)} Stopping it.")
            for output in job.last_words():
                _pass_on(output)
            return BROKEN
    code = job.exit_code or 0
    alarm = next(filter(None, map(judge.see, stream.close())), None)
    # A job that was cut short, as by pre-emption, had no chance to recover from a spike.
    ending = judge.finish()
    if ending and (code == 0 or ending.outcome is Outcome.NONFINITE):
        alarm = alarm or ending
    if alarm:
        _say(_finding(alarm, judge))
        return BROKEN
    if not judge.losses:
        _say(_NO_LOSS.format("was not"))
    return code


def _follow(job: Job, stream: LogStream, judge: LogJudge) -> Alarm | None:
    warn_at = time.monotonic() + _QUIET_SECONDS
    while (output := job.read()) is not None:
        _pass_on(output)
        for channel, chunk in output:
            with suppress(EndlessLine):  # no reason to end someone's job
                for event in stream.feed(chunk, channel):
                    if alarm := judge.see(event):
                        return alarm
        if not judge.losses and time.monotonic() > warn_at:
            _say(_NO_LOSS.format("is not yet"))
            warn_at = float("inf")
    return None


def _finding(alarm: Alarm, judge: LogJudge) -> str:
    unit = "step" if judge.has_steps else "logged loss number"
    place = "" if alarm.step is None else f" at {unit} {alarm.step}"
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


def _say(message: str) -> None:
    _pass_on([(STDERR, f"\nstabsearch: {message}\n".encode())])


@contextmanager
def _signals_passed_to(job: Job) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in JOB_SIGNALS]
    # Under nohup, a hang-up is meant to be ignored.
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {
        number: signal.signal(number, lambda sent, _: job.send_signal(sent)) for number in heeded
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
