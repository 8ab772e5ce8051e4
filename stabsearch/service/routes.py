"""The routes under /api. Those that only read the queue are async, and so wait for no thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from fastapi.security import HTTPBearer
from pydantic_core import to_json

from stabsearch.core.errors import suggest
from stabsearch.service.models import (
    Catalogue,
    Extension,
    Limits,
    Page,
    Problem,
    Refusal,
    State,
    Submission,
    Sweep,
)
from stabsearch.service.process import tail
from stabsearch.service.queue import Queue
from stabsearch.service.views import Snapshot, Snapshots, map_view, trial_view
from stabsearch.service.workloads import EXTENDABLE, Workload, flattened
from stabsearch.store.folder import WORKER_LOG

EVENT_SECONDS = 0.25
HEARTBEAT_SECONDS = 10
LOG_BYTES = 20_000
_FILES = {
    "report": ("report.json", "application/json"),
    "report.html": ("report.html", "text/html"),
    "trials.csv": ("trials.csv", "text/csv"),
    "recommended.yaml": ("recommended.yaml", "application/yaml"),
}


@dataclass
class Service:
    queue: Queue
    workloads: Mapping[str, Workload]
    limits: Limits
    is_closing: Callable[[], bool]
    snapshots: Snapshots = field(default_factory=Snapshots)

    def workload(self, name: str) -> Workload:
        if name not in self.workloads:
            raise Refusal(422, f"There is no workload '{name}'. {suggest(name, self.workloads)}")
        return self.workloads[name]

    def snapshot(self, sweep: Sweep) -> Snapshot | None:
        return self.snapshots.of(sweep, self.queue.folder(sweep.id))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
router = APIRouter(
    prefix="/api",
    # The gate checks the token; this only puts it in the schema.
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": Problem, "description": "Refused; `detail` says why."}},
)


def _gives(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


def _json(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")


@router.get("/workloads")
async def list_workloads(service: Served) -> Catalogue:
    """The workloads on offer, what a request may set in each, and the limits."""
    offered = [workload.info() for workload in service.workloads.values()]
    return Catalogue(workloads=offered, limits=service.limits)


@router.post("/sweeps")
def submit(
    service: Served,
    submission: Submission,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
) -> Sweep:
    """Queue a sweep or a check. The same key with the same body gives the same sweep again."""
    if earlier := service.queue.repeated(submission, idempotency_key):
        return earlier
    overrides = service.workload(submission.workload).vetted(submission.set, submission.kind)
    return service.queue.add(submission, overrides, idempotency_key)


@router.get("/sweeps")
async def list_sweeps(
    service: Served,
    limit: Annotated[int, Query(ge=1, le=200)] = 25,
    cursor: Annotated[int | None, Query(ge=1, le=2**53)] = None,
    state: State | None = None,
) -> Page:
    """Sweeps, newest first."""
    return service.queue.page(limit, cursor, state)


@router.get("/sweeps/{id}")
async def status(service: Served, id: str) -> Sweep:
    return service.queue.get(id)


@router.post("/sweeps/{id}/cancel")
def cancel(service: Served, id: str) -> Sweep:
    """Take a sweep out of the queue, or stop it. Its finished trials are kept."""
    return service.queue.cancel(id)


@router.post("/sweeps/{id}/extend")
def extend(service: Served, id: str, extension: Extension | None = None) -> Sweep:
    """Queue an ended sweep again, with its trials: under a larger budget, or as it was."""
    sweep, changes = service.queue.get(id), flattened(extension.set if extension else {})
    if others := changes.keys() - EXTENDABLE:
        raise Refusal(
            422,
            f"An extension may not set '{min(others)}', only: {', '.join(EXTENDABLE)}. "
            "Submit a new sweep for that.",
        )
    # Overrides apply in order, so the new ones go last.
    kept = {key: value for key, value in sweep.set.items() if key not in changes}
    overrides = service.workload(sweep.workload).vetted(kept | changes, sweep.kind)
    return service.queue.extend(id, overrides)


@router.get("/sweeps/{id}/events", **_gives("text/event-stream"))
async def events(service: Served, id: str) -> Response:
    """Server-sent events: the sweep, now and whenever it changes, until it has ended."""
    service.queue.get(id)
    headers = {"X-Accel-Buffering": "no"}
    return StreamingResponse(_changes(service, id), media_type="text/event-stream", headers=headers)


async def _changes(service: Service, id: str) -> AsyncIterator[str]:
    sent, sent_at = None, 0.0
    while not service.is_closing():
        sweep = service.queue.get(id)
        if sweep != sent or time.monotonic() - sent_at > HEARTBEAT_SECONDS:
            yield ": waiting\n\n" if sweep == sent else f"data: {sweep.model_dump_json()}\n\n"
            sent, sent_at = sweep, time.monotonic()
        if sweep.has_ended:
            return
        await asyncio.sleep(EVENT_SECONDS)


@router.get("/sweeps/{id}/map", include_in_schema=False)
def live_map(service: Served, id: str) -> Response:
    """What the page draws. Its shape is not promised."""
    sweep = service.queue.get(id)
    return _json(map_view(sweep, service.snapshot(sweep)))


@router.get("/sweeps/{id}/trials", **_gives("application/json"))
def trials(service: Served, id: str) -> Response:
    """The trials that have ended so far, with the fields of trials.csv."""
    snapshot = service.snapshot(service.queue.get(id))
    return _json({"trials": snapshot.summary.trials if snapshot else []})


@router.get("/sweeps/{id}/trials/{number}", **_gives("application/json"))
def trial(service: Served, id: str, number: int) -> Response:
    """One trial with its `curves`, as [step, value] pairs, and its `diagnosis`."""
    return _json(trial_view(service.snapshot(service.queue.get(id)), number))


@router.get("/sweeps/{id}/log", **_gives("text/plain"))
def log(service: Served, id: str) -> Response:
    """The end of what the sweep and its workers printed."""
    sweep = service.queue.get(id)
    paths = [service.queue.log_path(sweep.id), service.queue.folder(sweep.id) / WORKER_LOG]
    return PlainTextResponse("\n".join(filter(None, (tail(path, LOG_BYTES) for path in paths))))


def _file_route(name: str, media_type: str) -> Callable[..., Response]:
    def fetch(service: Served, id: str) -> Response:
        sweep = service.queue.get(id)
        if not sweep.has_ended:
            raise Refusal(409, f"The sweep is {sweep.state}. {name} is written when it ends.")
        try:
            content = (service.queue.folder(sweep.id) / name).read_bytes()
        except FileNotFoundError:
            why = sweep.answer or sweep.state
            raise Refusal(404, f"This sweep has no {name}: it ended as {why}.") from None
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(content, media_type=media_type, headers=headers)

    return fetch


for _path, (_name, _type) in _FILES.items():
    router.get(f"/sweeps/{{id}}/{_path}", name=f"Fetch {_name}", **_gives(_type))(
        _file_route(_name, _type)
    )
