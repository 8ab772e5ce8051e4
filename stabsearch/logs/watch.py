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
from stabsearch.logs.process import STDERR, STDOUT, Job, Output
from stabsearch.logs.stream import LogStream

BROKEN = 86
_QUIET_SECONDS = 600
# Schedulers warn of a time limit with the USR signals.
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# How long processes that outlive the job may go on printing.
_LINGER_SECONDS = 2.0
_NO_LOSS = "no training loss was found in the job's output, so it {} guarded. Give --pattern."


def watch_job(command: Sequence[str], stream: LogStream, judge: LogJudge, grace: float) -> int:
    """The job's exit code, or 86."""
    job = Job(command, merge_output=_share_a_file(), inherit_stdin=True)
    with job, _signals_passed_to(job):
        if alarm := _follow(job, stream, judge):
            _say(f"{_finding(alarm, judge)} Stopping it.")
            job.stop(grace, _pass_on)
            while output := job.read(0):
                _pass_on(output)
            return BROKEN
        job.stop(grace, _pass_on)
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
    warn_at, give_up_at = time.monotonic() + _QUIET_SECONDS, None
    while (output := job.read()) is not None:
        _pass_on(output)
        for channel, chunk in output:
            with suppress(EndlessLine):  # no reason to end someone's job
                for event in stream.feed(chunk, channel):
                    if alarm := judge.see(event):
                        return alarm
        now = time.monotonic()
        if not judge.losses and now > warn_at:
            _say(_NO_LOSS.format("is not yet"))
            warn_at = float("inf")
        if give_up_at is not None and now > give_up_at:
            break
        if give_up_at is None and job.exit_code is not None:
            give_up_at = now + _LINGER_SECONDS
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
    numbers = [getattr(signal, name) for name in _PASSED_ON]
    # Under nohup, a hang-up is meant to be ignored.
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda sent, _: job.send(sent)) for number in heeded}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
