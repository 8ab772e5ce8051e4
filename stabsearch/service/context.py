"""What the routes share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from stabsearch.config.plan import Plan
from stabsearch.core.errors import suggest
from stabsearch.core.summary import Summary
from stabsearch.service.events import Streams
from stabsearch.service.models import Limits, Refusal, Sweep
from stabsearch.service.queue import Queue
from stabsearch.service.snapshots import Snapshot, Snapshots
from stabsearch.service.workloads import Workload


@dataclass
class Service:
    queue: Queue
    workloads: Mapping[str, Workload]
    limits: Limits
    streams: Streams
    snapshots: Snapshots = field(default_factory=Snapshots)

    def workload(self, name: str) -> Workload:
        if name not in self.workloads:
            raise Refusal(422, f"There is no workload '{name}'. {suggest(name, self.workloads)}")
        return self.workloads[name]

    def summary(self, sweep: Sweep) -> Summary | None:
        snapshot = self._snapshot(sweep)
        return snapshot.summary if snapshot else None

    def plan(self, sweep: Sweep) -> Plan | None:
        snapshot = self._snapshot(sweep)
        return snapshot.plan if snapshot else None

    def earlier_summary(self, sweep: Sweep) -> Summary | None:
        """Return the sweep as it was when it last finished, while an extension has not."""
        if not sweep.earlier_answer:
            return None
        snapshot = self.snapshots.of(self.queue.earlier_folder(sweep.id))
        return snapshot.summary if snapshot else None

    def _snapshot(self, sweep: Sweep) -> Snapshot | None:
        return self.snapshots.of(self.queue.folder(sweep.id), is_running=not sweep.has_ended)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
