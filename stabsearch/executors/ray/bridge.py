"""The process that starts or joins Ray, and hands the driver's trials to actors."""

import math
import queue
import socket
import threading
import time
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError, RuntimeEnvSetupError

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.executors.base import Finished
from stabsearch.executors.devices import visible_gpus
from stabsearch.executors.patience import Patience
from stabsearch.executors.ray.executor import Job, Status
from stabsearch.executors.ray.host_group import HostGroup
from stabsearch.executors.ray.project import Project
from stabsearch.executors.ray.resources import Resources, on_cluster, on_this_machine
from stabsearch.processes.child import PACKAGE

# How many nodes a trial may go down with before it is given up as the cause.
ATTEMPTS = 3
# How long trials wait with no worker at all: an autoscaler needs minutes.
NO_WORKER_SECONDS = 600.0
_OBJECT_STORE_BYTES = 200 * 2**20


def main(channel: Connection) -> None:
    job: Job = channel.recv()
    try:
        resources = _start(job) if job.scratch else _join(job)
    except StabsearchError as refusal:
        channel.send(refusal)
    except Exception as error:
        traceback.print_exc()
        verb = "started" if job.scratch else f"joined at {job.options.address}"
        channel.send(StabsearchError(f"Ray could not be {verb}: {error}"))
    else:
        if not job.setup.has_process_group:
            resources = resources.on_one_host()
        Dispatcher(channel, job, resources).serve()
    threading.Event().wait()  # the driver reads the refusal, then ends this process


def _start(job: Job) -> Resources:
    resources = on_this_machine(job.setup.device, job.workers, job.options, job.setup.ranks or 1)
    ray.init(
        address="local",
        num_cpus=math.ceil(resources.workers * resources.ranks * resources.cpus),
        num_gpus=len(visible_gpus()) if resources.gpus else 0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(job.scratch),
    )
    return resources


def _join(job: Job) -> Resources:
    address = job.options.address or ""
    where = urlsplit(address if "://" in address else f"//{address}")
    try:
        if where.port:  # Ray itself would keep trying for many minutes
            socket.create_connection((where.hostname, where.port), timeout=20).close()
    except (OSError, ValueError) as error:
        raise StabsearchError(
            f"No Ray answers at {address} ({error}). Give the address that `ray start --head` "
            "printed, or leave `ray.address` out to run on this machine."
        ) from None
    # Sending the package spares the nodes an install of this very version.
    ray.init(address=address, runtime_env={"py_modules": [str(PACKAGE)]})
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return on_cluster(nodes, job.setup.device, job.workers, job.options, job.setup.ranks or 1)


@dataclass(frozen=True)
class _Order:
    ticket: int
    spec: TrialSpec
    attempt: int = 1


class Dispatcher:
    """A thread for each worker keeps its actors alive, and feeds them from one queue."""

    def __init__(self, channel: Connection, job: Job, resources: Resources) -> None:
        self._channel = channel
        self._resources = resources
        self._scratch = job.scratch
        self._project = Project.of(job.setup)
        self._patience = Patience(job.setup.stall_seconds)
        # Ray shows every GPU to an actor that asked for none.
        self._environment = job.restored | ({} if resources.gpus else {"CUDA_VISIBLE_DEVICES": ""})
        self._orders = queue.SimpleQueue[_Order]()
        # The current step of each slot whose actors are alive.
        self._steps: dict[int, int] = {}
        self._archive: Any = None
        self._sending = threading.Lock()
        self._packing = threading.Lock()

    def serve(self) -> None:
        self._report()
        asked = f"{self._resources.cpus:g} CPUs and {self._resources.gpus:g} GPUs"
        if self._resources.ranks > 1:
            asked += f" for each of {self._resources.ranks} ranks"
        print(f"stabsearch: asking Ray for {self._resources.workers} workers, each with {asked}")
        for slot in range(self._resources.workers):
            threading.Thread(target=self._run_slot, args=(slot,), daemon=True).start()
        had_worker_at = time.monotonic()
        while time.monotonic() - had_worker_at < NO_WORKER_SECONDS:
            if self._channel.poll(1):
                self._orders.put(_Order(*self._channel.recv()))
            if self._steps:
                had_worker_at = time.monotonic()
        self._send(
            StabsearchError(
                f"For {NO_WORKER_SECONDS:.0f} s Ray did not have {asked} free. Lower `ray.cpus` or "
                "`ray.gpus`, or add nodes, and run the same command again."
            )
        )

    def _run_slot(self, slot: int) -> None:
        failed_starts = 0
        try:
            while True:
                hosts = HostGroup(self._project, self._resources, self._environment, self._scratch)
                try:
                    hosts.prepare(self._packed)
                    failed_starts = 0
                    self._steps[slot] = 0
                    while True:
                        self._serve_one(slot, hosts)
                except (RayTaskError, RuntimeEnvSetupError):
                    raise
                except RayError as error:
                    print(f"stabsearch: replacing a worker that Ray lost: {error}")
                    if self._steps.pop(slot, None) is None:
                        failed_starts += 1
                    if failed_starts > ATTEMPTS:
                        raise
                    hosts.close()
        except Exception as error:
            traceback.print_exc()
            self._send(
                StabsearchError(
                    "A worker cannot run on Ray. Each node needs this machine's versions of Python "
                    f"and Ray, and stabsearch's dependencies.\n{error}"
                )
            )

    def _packed(self) -> Any:
        with self._packing:
            if self._archive is None:
                archive, left = self._project.pack()
                for path in left:
                    print(f"stabsearch: too large to send to other nodes: {path}")
                self._archive = ray.put(archive)
            return self._archive

    def _serve_one(self, slot: int, hosts: HostGroup) -> None:
        try:
            order = self._orders.get(timeout=5)
        except queue.Empty:
            # Finds a node that went while idle, so that it is replaced before it is needed.
            hosts.check_nodes()
            return
        began = False
        outcome = None
        try:
            hosts.begin(order.spec, self._patience)
            began = True
            while outcome is None:
                outcome = hosts.poll(self._patience)
                self._steps[slot] = 0 if outcome else hosts.step
                self._report()
        except RayError as error:
            self._retry(order, error, counts=began)
            raise
        self._send(Finished(order.ticket, outcome) if isinstance(outcome, TrialResult) else outcome)

    def _retry(self, order: _Order, error: RayError, *, counts: bool) -> None:
        attempt = order.attempt + 1 if counts else order.attempt
        if attempt <= ATTEMPTS:
            self._orders.put(replace(order, attempt=attempt))
            return
        how = "stopped answering" if isinstance(error, GetTimeoutError) else "was lost"
        detail = f"The Ray worker {how} on each of {ATTEMPTS} attempts. See workers.log."
        self._send(Finished(order.ticket, TrialResult(outcome=Outcome.ERROR, detail=detail)))

    def _report(self) -> None:
        with self._sending:
            self._channel.send(Status(self._resources.workers, sum(self._steps.copy().values())))

    def _send(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)
