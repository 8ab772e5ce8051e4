"""Runs a command, and ends all that it started once it exits or its owner goes.

A thread in the command would not do: native code can hold the interpreter lock. A process group
would not either: launchers and daemons start sessions of their own. This file is run as a script,
and imports only the standard library, so that it starts quickly.

It sends two numbers on the control socket: the command's pid, or minus the errno with which it
failed to start, and later its exit code. The socket closes when every process is gone.

With `lingers`, what the command leaves behind runs on until the owner decides: shutting the socket
ends it, and sending a byte lets it go free.
"""

import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# What a terminal or a cluster's scheduler sends to a job. They are meant for the command.
JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck in a device driver cannot be killed, and is not waited for.
_KILL_SECONDS = 4


class Reaper:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control = control
        self._parent = parent
        self._exit_codes: dict[int, int] = {}
        if sys.platform == "linux":  # orphans then come to this process, wherever they hid
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def wait(self, child: int, its_descriptors: str, *, lingers: bool = False) -> None:
        """Until the child exits, the parent dies, or the owner shuts the socket or writes to it."""
        for name in JOB_SIGNALS:
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        for descriptor in its_descriptors.split():
            os.close(int(descriptor))
        shut = select.poll()
        shut.register(self._control, select.POLLIN)
        while os.getppid() == self._parent and child not in self._exit_codes and not shut.poll(50):
            self._reap()
        if lingers and child in self._exit_codes:
            self.say(self._exit_codes[child])
            while os.getppid() == self._parent and self._reap() and not shut.poll(50):
                pass
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RD)  # which wakes the other reaper

    def is_dismissed(self, flags: int = 0) -> bool:
        """Whether the owner has let the processes go free. Call it after `wait`."""
        try:
            return bool(self._control.recv(1, flags | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def stop(self, leader: int, grace: float) -> int:
        """SIGTERM, then SIGKILL. A launcher stops its own ranks: they are ours only as orphans."""
        deadline = time.monotonic() + grace
        told = set[int]()
        pause = 0.002
        while self._reap() and time.monotonic() < deadline + _KILL_SECONDS:
            groups = {leader, *_groups_of_children()}
            if time.monotonic() >= deadline:
                _signal(groups, signal.SIGKILL)
            _signal(groups - told, signal.SIGTERM, signal.SIGCONT)
            told |= groups
            pause = min(2 * pause, 0.1)
            time.sleep(pause)
        _signal({leader}, signal.SIGKILL)  # only Linux hands us its orphans
        return self._exit_codes.get(leader, -signal.SIGKILL)

    def say(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(b"%d " % number)

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def _signal(groups: set[int], *numbers: int) -> None:
    for group in groups:
        for number in numbers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)


def _groups_of_children() -> Iterator[int]:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _, parent, group, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(group)


def main(
    socket_fd: str, owner: str, grace: str, passed: str, scratch: str, lingers: str, *command: str
) -> None:
    control = socket.socket(fileno=int(socket_fd))
    outer = os.getpid()
    control.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, no exit would be reported
    # Two reapers, so that either cleans up if the other is killed. Ray kills an actor's children.
    reaper = Reaper(control, parent=int(owner))
    if inner := os.fork():
        reaper.wait(inner, passed)
        with suppress(ChildProcessError):
            os.waitpid(inner, 0)
        if not reaper.is_dismissed():
            reaper.stop(inner, grace=0)
    else:
        reaper = Reaper(control, parent=outer)
        try:
            process = subprocess.Popen(command, close_fds=False, start_new_session=True)
        except OSError as error:
            reaper.say(-(error.errno or 1))
        else:
            reaper.say(process.pid)
            reaper.wait(process.pid, passed, lingers=bool(lingers))
            if not reaper.is_dismissed(socket.MSG_PEEK):  # the outer reaper must read it too
                reaper.say(reaper.stop(process.pid, float(grace)))
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
