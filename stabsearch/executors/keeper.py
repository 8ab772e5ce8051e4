"""Small processes that stand above a child, and end all that it started when its owner goes.

A thread would not do: a trial stuck in native code can hold the interpreter lock. A process
group would not either: launchers and daemons start sessions of their own.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def kept_channel() -> Connection:
    """Fork the keepers. Only the child returns, with its channel to the owner."""
    channel, lifeline, parent = map(int, sys.argv[1:4])
    scratch = sys.argv[4]
    del sys.argv[1:]  # the user's module may parse arguments as it is imported
    # Two, so that either cleans up if the other is killed. Ray kills an actor's direct children.
    for _ in range(2):
        keeper = os.getpid()
        if sys.platform == "linux":  # orphans then come to this process, wherever they hid
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if child := os.fork():
            try:
                os.close(channel)
                _keep(child, parent, lifeline, scratch)
            finally:
                os.killpg(0, signal.SIGKILL)
        parent = keeper
    os.close(lifeline)
    os.set_inheritable(channel, False)
    return Connection(channel)


def _keep(child: int, parent: int, lifeline: int, scratch: str) -> None:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.SIG_IGN)
    watch = select.poll()
    watch.register(lifeline, select.POLLIN)
    while os.getppid() == parent:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            with suppress(OSError):
                os.write(lifeline, b"%d " % os.waitstatus_to_exitcode(status))
            break
        if not ended and watch.poll(1000 * _POLL_SECONDS):
            break
    while children := list(_children()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


def _children() -> Iterator[int]:
    """None where there is no /proc: the process group is all that can be ended there."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(process.name)
