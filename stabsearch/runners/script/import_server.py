"""A worker's handle on the process that holds a script's libraries, ready to be forked."""

import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

from stabsearch.core.attachment import Libraries
from stabsearch.processes.job import STDOUT, Job
from stabsearch.processes.supervisor import Supervised
from stabsearch.runners.attached.order import Report
from stabsearch.runners.script.sandbox import Sandbox

_START = (
    "import sys; del sys.path[0]; from _stabsearch_hook import attach, install; "
    "attach.load('stabsearch.runners.attached.server').main(attach, install, int(sys.argv[1]))"
)
# What a launcher gives each rank, and what each worker and trial has of its own.
_NOT_SHARED = ("RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC", "STABSEARCH", "VISIBLE_DEVICES")


def portable(report: Report, box: Sandbox) -> Libraries:
    """The script's imports, with only the variables that it or its launcher had set for them."""
    given = os.environ | box.environment

    def is_own(name: str, value: str) -> bool:
        is_shared = not any(part in name for part in _NOT_SHARED)
        return is_shared and given.get(name) != value and str(box.scratch.parent) not in value

    imports = [
        (module, {name: value for name, value in variables.items() if is_own(name, value)})
        for module, variables in report.imports
    ]
    return Libraries(python=report.python, imports=imports)


class ImportServer:
    def __init__(self, libraries: Libraries, box: Sandbox) -> None:
        """Waits for the imports. Every later trial must have the same path for its folder."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = Supervised(
                [libraries.python, "-c", _START, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=box.directory,
                env=os.environ | box.environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self.is_ready = self._send(libraries.imports) and bool(self._socket.recv(1))

    def start(self, argv: Sequence[str], environment: Mapping[str, str]) -> Job:
        control, their_control = socket.socketpair()
        reading, writing = os.pipe()
        request = {
            "argv": argv,
            "environment": {**os.environ, "PYTHONUNBUFFERED": "1", **environment},
        }
        with their_control:
            self.is_ready = self._send(request, their_control.fileno(), writing)
        os.close(writing)
        return _ForkedJob(control, reading)

    def _send(self, message: object, *descriptors: int) -> bool:
        with os.fdopen(os.memfd_create("request"), "w+") as file:
            json.dump(message, file)
            file.seek(0)
            try:
                socket.send_fds(self._socket, [b"."], [file.fileno(), *descriptors])
            except OSError:
                return False
        return True


class _ForkedJob(Job):
    """The server is its reaper."""

    def __init__(self, control: socket.socket, output: int) -> None:
        self._listen_to(control, grace=0)
        self._pipes = {os.fdopen(output, "rb", buffering=0): STDOUT}

    def _wait_for_reaper(self) -> None: ...
