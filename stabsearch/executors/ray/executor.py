"""The driver's side of the Ray executor. It never imports Ray."""

import os
import site
import socket
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from stabsearch.config.schema import Ray
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialSpec
from stabsearch.executors.base import Finished, WorkerSetup
from stabsearch.executors.devices import OneDevice
from stabsearch.executors.ray.resources import is_private
from stabsearch.processes.child import PACKAGE, Child

# Ray puts its sockets in the scratch folder, and a socket's path holds about 100 bytes.
_LONGEST_TEMP_DIR = 20


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the bridge is told first."""

    setup: WorkerSetup
    workers: int | None
    options: Ray
    # Only for a private Ray: its folder, and the user's own values of what was set for it.
    scratch: Path | None
    restored: dict[str, str]


@dataclass(frozen=True)
class Status:
    slots: int
    steps_in_flight: int


class RayExecutor:
    """Talks to Ray through a process of its own.

    Ray reads its settings once at import, takes over signal handlers and prints. Kept apart, it
    does none of that to the user's notebook, leaves their own `ray.init` alone, and ends with us.
    """

    def __init__(self, setup: WorkerSetup, workers: int | None, options: Ray) -> None:
        if setup.device.startswith("cuda:"):
            raise StabsearchError(
                f"device is '{setup.device}', but Ray gives each trial its GPU. Use `device: cuda`."
            )
        if options.gpus and options.gpus > 1 and options.gpus % 1:
            raise StabsearchError(f"ray.gpus is {options.gpus:g}. Above 1, give a whole number.")
        if (setup.ranks or 1) > 1 and options.gpus not in (None, 0, 1):
            raise StabsearchError(
                f"ray.gpus is {options.gpus:g}, but each rank has one. Leave it out."
            )
        self._status = Status(1, 0)
        self._device = OneDevice()
        with ExitStack() as stack:
            scratch = None
            environment = {"RAY_USAGE_STATS_ENABLED": "0"}
            if is_private(options):
                folder = tempfile.gettempdir()
                folder = folder if len(folder) <= _LONGEST_TEMP_DIR else "/tmp"
                scratch = Path(tempfile.mkdtemp(prefix="ss-", dir=folder))
                environment = loopback_environment(scratch, stack)
            with setup.log_path.open("ab") as log:
                self._bridge = Child(f"{__package__}.bridge", log, environment, scratch)
            stack.callback(self._bridge.close)
            job = Job(
                setup=setup,
                workers=workers,
                options=options,
                scratch=scratch,
                restored={"HOME": str(Path.home())} if scratch else {},
            )
            self._bridge.send(job)
            self._stack = stack.pop_all()

    @property
    def slots(self) -> int:
        """One until Ray is up, so that a time budget and Ctrl-C hold while it starts."""
        return self._status.slots

    @property
    def steps_in_flight(self) -> int:
        return self._status.steps_in_flight

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        self._bridge.send((ticket, spec))

    def collect(self, timeout: float) -> list[Finished]:
        deadline = time.monotonic() + timeout
        channel = self._bridge.channel
        finished: list[Finished] = []
        try:
            while channel.poll(0 if finished else max(0, deadline - time.monotonic())):
                message = channel.recv()
                if isinstance(message, StabsearchError):
                    raise message
                if isinstance(message, Status):
                    self._status = message
                else:
                    self._device.check(message.result.device)
                    finished.append(message)
        except (EOFError, OSError):
            if not finished:  # these are stored first, and the next call raises
                raise StabsearchError(
                    f"The connection to Ray {self._bridge.describe_exit()}. See "
                    "workers.log. Finished trials are kept: run the same command to carry on."
                ) from None
        return finished

    def close(self) -> None:
        self._stack.close()


def loopback_environment(scratch: Path, stack: ExitStack) -> dict[str, str]:
    """The settings under which a Ray that is started here contacts nothing but this machine."""
    # Without this file in HOME, Ray probes the metadata addresses of several clouds.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray may send one report to say that reports are off. This port is held, and refuses it.
    sink = stack.enter_context(socket.socket())
    sink.bind(("127.0.0.1", 0))
    search_path = [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]
    return {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),  # or `pip install --user` would move with HOME
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.getsockname()[1]}",
        # Otherwise Ray finds its own address by way of a public DNS server, and listens on it.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
