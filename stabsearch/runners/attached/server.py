"""The import server: it imports a script's libraries once, and forks for each trial.

A trial's fork confines itself, and starts the user's command as it is. Each Python that the command
starts asks for a fork of its own (`hook/handover.py`), which runs the script from its first line.
So a launcher and its ranks are served alike.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stabsearch.core.attachment import Imports
from stabsearch.hook import confine, handover
from stabsearch.hook.install import VARIABLE
from stabsearch.processes.reaper import JOB_SIGNALS, Reaper

Request = dict[str, Any]


def main(attach: Any, install: Any, descriptor: int) -> None:
    """Import the libraries and serve trials. A script's fork goes on to run it.

    `attach` and `install` are the hook's modules, as this Python loaded them at its start.
    """
    worker = socket.socket(fileno=descriptor)
    worker.set_inheritable(False)
    imports, _ = _receive(worker)
    set_by_libraries = _import(imports)
    if not _can_fork():
        return
    worker.send(b".")
    request = _serve_trials(worker)
    # Only a trial's own fork gets here.
    hook = json.loads(request["environment"][VARIABLE])
    confine.confine(hook)
    install.allow_writes(hook["overlaid"])
    server = [str(Path(hook["scratch"], "server")), sys.prefix]
    variables = {VARIABLE: json.dumps(hook), handover.VARIABLE: json.dumps(server)}
    request = _serve_pythons(request["argv"], request["environment"] | variables, server[0])
    # Only a script's own fork gets here.
    os.environ.clear()
    os.environ.update(set_by_libraries | request["environment"])
    tempfile.tempdir = None
    attach.IMPORTS.began = time.monotonic()
    attach.start()
    _run(request["words"], request["path"])


def _receive(worker: socket.socket) -> tuple[Any, list[int]]:
    _, descriptors, _, _ = socket.recv_fds(worker, 1, 3)
    if not descriptors:
        os._exit(0)
    with os.fdopen(descriptors[0]) as file:
        return json.load(file), descriptors[1:]


def _import(imports: Imports) -> dict[str, str]:
    """Import the libraries, and return the environment variables that they set."""
    gc.disable()  # collecting among objects that never die is a quarter of the time
    # Asking CUDA itself whether there is a GPU would spoil it for every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    set_by_libraries: dict[str, str] = {}
    for module, variables in imports:
        os.environ.update(variables)
        before = dict(os.environ)
        with suppress(Exception):  # the script will meet the same error, and may expect it
            importlib.import_module(module)
        set_by_libraries |= dict(os.environ.items() - before.items())
        if "torch" in sys.modules:
            importlib.import_module("stabsearch.instrument.patches").install()
    importlib.import_module("stabsearch.runners.attached.entry")
    gc.freeze()
    gc.enable()
    return set_by_libraries


def _can_fork() -> bool:
    return threading.active_count() == 1 and not sys.modules["torch"].cuda.is_initialized()


def _serve_trials(worker: socket.socket) -> Request:
    while True:
        message, (control_descriptor, output) = _receive(worker)
        with socket.socket(fileno=control_descriptor) as control:
            reaper = Reaper(control, parent=os.getppid())
            if not (trial := os.fork()):
                worker.close()
                os.setsid()
                for name in JOB_SIGNALS:
                    signal.signal(getattr(signal, name), signal.SIG_DFL)
                for stream in (1, 2):
                    os.dup2(output, stream)
                os.close(output)
                return dict(message)
            reaper.say(trial)
            reaper.wait(trial, str(output))
            reaper.say(reaper.stop(trial, grace=0))


def _serve_pythons(argv: list[str], environment: dict[str, str], path: str) -> Request:
    """Run the command, and exit as it does."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(handover.short_path(path))
        listener.listen()
        command = subprocess.Popen(argv, env=environment)
        # Each script's process, and the connection of its stand-in.
        scripts: dict[int, socket.socket] = {}
        while (code := command.poll()) is None:
            ready = select.select([listener, *scripts.values()], [], [], 0.02)[0]
            _reap(scripts, gone=ready)
            if listener in ready:
                stand_in = listener.accept()[0]
                *streams, folder = socket.recv_fds(stand_in, 1, 4)[1]
                with stand_in.makefile() as lines:
                    request: Request = json.loads(lines.readline())
                if not (script := os.fork()):
                    for each in [stand_in, *scripts.values()]:
                        each.close()
                    for number, stream in enumerate(streams):
                        os.dup2(stream, number)
                    os.fchdir(folder)
                for descriptor in [*streams, folder]:
                    os.close(descriptor)
                if not script:
                    return request
                stand_in.sendall(b"%d\n" % script)
                scripts[script] = stand_in
    os._exit(code if code >= 0 else 128 - code)


def _reap(scripts: dict[int, socket.socket], gone: list[socket.socket]) -> None:
    for script, stand_in in list(scripts.items()):
        if stand_in in gone:
            os.kill(script, signal.SIGKILL)
        ended, status = os.waitpid(script, 0 if stand_in in gone else os.WNOHANG)
        if ended:
            with suppress(OSError), scripts.pop(script):
                stand_in.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def _run(words: list[str], path: list[str]) -> None:
    """As Python runs `-m module` or a script."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.orig_argv = [sys.executable, *words]
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path[:] = [str(Path.cwd()), *path]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path[:] = [str(Path(words[0]).resolve().parent), *path]
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")
