"""Start the service: claim its folder, settle the token, listen, and run the queue."""

import ipaddress
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from stabsearch.core.errors import StabsearchError
from stabsearch.service import tokens
from stabsearch.service.app import make_app
from stabsearch.service.connections import BACKLOG, Server, within_descriptors
from stabsearch.service.context import Service
from stabsearch.service.events import Streams
from stabsearch.service.gpus import GpuPool
from stabsearch.service.models import Limits
from stabsearch.service.queue import Queue, check_format
from stabsearch.service.scheduler import Scheduler
from stabsearch.service.workloads import Workload


def run_server(
    workloads: Mapping[str, Workload],
    limits: Limits,
    *,
    data: Path,
    host: str,
    port: int,
    parallel: int | None,
    gpu_names: Sequence[str],
    sweeps_per_gpu: int,
    say: Callable[[str], None],
) -> None:
    data = data.expanduser().absolute()
    limits = within_descriptors(limits)
    gpus = GpuPool(gpu_names, sweeps_per_gpu)
    parallel = parallel or gpus.capacity or 1
    with ExitStack() as stack:
        stack.enter_context(_claimed(data))
        given = tokens.from_environment()
        token = given or tokens.kept_in(data / "token")
        listener = stack.enter_context(_listen(host, port))
        queue = stack.enter_context(closing(Queue(data, limits.queue)))
        scheduler = Scheduler(queue, workloads, gpus, parallel, data / "sweeps.lock")
        streams = Streams(queue, limits.streams, is_closing=lambda: server.should_exit)
        app = make_app(Service(queue, workloads, limits, streams), scheduler, token)
        server: Server = Server(app, limits)
        address, port = listener.getsockname()[:2]
        say(f"Workloads: {', '.join(workloads)}. GPUs: {len(gpus.names)}. At once: {parallel}.")
        say(f"At most {limits.connections} connections, {limits.streams} of them event streams.")
        say(f"Token: from {tokens.VARIABLE}" if given else f"Token: {token}")
        if not ipaddress.ip_address(address).is_loopback:
            say("Warning: this is plain HTTP beyond loopback. Put a TLS proxy in front of it.")
        say(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}")
        scheduler.start()
        stack.callback(scheduler.close)
        server.run([listener])


@contextmanager
def _claimed(data: Path) -> Iterator[None]:
    if data.exists() and not data.is_dir():
        raise StabsearchError(f"{data} is a file. Choose a folder for --data.")
    check_format(data)  # before the lock and the token, which are files too
    data.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(data / "server.lock").acquire(timeout=0)
    except Timeout:
        raise StabsearchError(
            f"Another `stabsearch serve` is using {data}. Stop it, or choose another --data."
        ) from None
    with held:
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise StabsearchError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    # Without this, each answer on a kept connection waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
