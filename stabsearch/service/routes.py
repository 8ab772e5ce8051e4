"""The routes under /api. Those that only read the queue are async, and so wait for no thread."""

from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import PlainTextResponse, Response
from fastapi.security import HTTPBearer
from pydantic_core import to_json

from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Summary
from stabsearch.report.page import render_comparison
from stabsearch.report.terminal import render_text
from stabsearch.service.changes import refuse_if_changed
from stabsearch.service.context import Served, Service
from stabsearch.service.extension import extended
from stabsearch.service.files import find_file
from stabsearch.service.models import (
    Catalogue,
    Extended,
    Extension,
    Page,
    Problem,
    Refusal,
    State,
    Submission,
    Sweep,
)
from stabsearch.service.process import tail
from stabsearch.service.views import map_view, trial_view
from stabsearch.service.workloads import flattened
from stabsearch.store.folder import WORKER_LOG

LOG_BYTES = 20_000
_FILES = {
    "report": ("report.json", "application/json"),
    "report.html": ("report.html", "text/html"),
    "trials.csv": ("trials.csv", "text/csv"),
    "recommended.yaml": ("recommended.yaml", "application/yaml"),
}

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
    """Queue a sweep, a check or a rescue. The same key and body give the same sweep again."""
    if earlier := service.queue.repeated(submission, idempotency_key):
        return earlier
    workload = service.workload(submission.workload)
    vetting = workload.vet(submission.set, submission.kind, submission.within)
    return service.queue.add(submission, vetting.accepted(), idempotency_key)


@router.get("/sweeps")
async def list_sweeps(
    service: Served,
    limit: Annotated[int, Query(ge=1, le=200)] = 25,
    cursor: Annotated[int | None, Query(ge=1, le=2**53)] = None,
    state: State | None = None,
) -> Page:
    """Sweeps, newest first. It takes `limit`, `state`, and as `cursor` the last page's `next`."""
    return service.queue.page(limit, cursor, state)


@router.get("/sweeps/{id}")
async def status(service: Served, id: str) -> Sweep:
    """The sweep: its `state`, `position`, `progress`, `answer`, `exit_code` and `error`."""
    return service.queue.get(id)


@router.post("/sweeps/{id}/cancel")
def cancel(service: Served, id: str) -> Sweep:
    """Take a sweep out of the queue, or stop it. Its finished trials are kept."""
    return service.queue.cancel(id)


@router.post("/sweeps/{id}/extend")
def extend(service: Served, id: str, extension: Extension | None = None) -> Extended:
    """Queue an ended sweep again, with its trials: under a larger budget, or as it was."""
    sweep = service.queue.get(id)
    changes = flattened(extension.set if extension else {})
    workload = service.workload(sweep.workload)
    found = extended(workload, sweep, service.summary(sweep), changes, service.plan(sweep))
    overrides = found.vetting.accepted()
    if sweep.has_ended:
        refuse_if_changed(workload, overrides, service.queue.folder(id))
    queued = service.queue.extend(id, overrides)
    return Extended(**dict(queued), adds=f"{found.adds} {found.why_nothing}".strip())


@router.get("/sweeps/{id}/events", **_gives("text/event-stream"))
async def events(service: Served, id: str) -> Response:
    """Server-sent events: the sweep, now and whenever it changes, until it has ended."""
    return service.streams.of(id)


@router.get("/sweeps/{id}/map", **_gives("application/json"))
def live_map(service: Served, id: str) -> Response:
    """The map so far: its `panels`, `trials` and `marks`, and once it is done its `answers`."""
    sweep = service.queue.get(id)
    return _json(map_view(sweep, service.summary(sweep)))


@router.get("/sweeps/{id}/answer", **_gives("text/plain"))
def answer(service: Served, id: str) -> Response:
    """The report of a sweep that is done, as `stabsearch run` prints it."""
    return PlainTextResponse(render_text(_finished(service, service.queue.get(id)), None).plain)


@router.get("/sweeps/{id}/compare/{old}", **_gives("application/json"))
def compare(service: Served, id: str, old: str) -> Response:
    """Whether a limit moved since the sweep `old`, as `stabsearch compare --json` has it."""
    from stabsearch.mapping import shifts  # it needs SciPy

    before, after = map(service.queue.get, (old, id))
    summaries = _finished(service, before), _finished(service, after)
    workloads = (before.workload, after.workload) if before.workload != after.workload else None
    try:
        found = shifts.compare(*summaries, (before.title, after.title), workloads)
    except StabsearchError as error:
        apart = f"{shifts.of_different_workloads(workloads)} " if workloads else ""
        raise Refusal(409, f"{apart}{error}") from None
    return _json(found.model_dump() | {"html": str(render_comparison(found))})


def _finished(service: Service, sweep: Sweep) -> Summary:
    summary = service.summary(sweep) if sweep.state == "done" else service.earlier_summary(sweep)
    if not summary:
        raise Refusal(409, f"{sweep.title} has no answer: it is {sweep.state}.")
    return summary


@router.get("/sweeps/{id}/trials", **_gives("application/json"))
def trials(service: Served, id: str) -> Response:
    """The trials that have ended so far, with the fields of trials.csv."""
    summary = service.summary(service.queue.get(id))
    return _json({"trials": summary.trials if summary else []})


@router.get("/sweeps/{id}/trials/{number}", **_gives("application/json"))
def trial(service: Served, id: str, number: int) -> Response:
    """One trial with its `curves`, as [step, value] pairs, and its `diagnosis`."""
    return _json(trial_view(service.summary(service.queue.get(id)), number))


@router.get("/sweeps/{id}/log", **_gives("text/plain"))
def log(service: Served, id: str) -> Response:
    """The end of what the sweep and its workers printed."""
    sweep = service.queue.get(id)
    paths = [service.queue.log_path(sweep.id), service.queue.folder(sweep.id) / WORKER_LOG]
    return PlainTextResponse("\n".join(filter(None, (tail(path, LOG_BYTES) for path in paths))))


@router.get("/sweeps/{id}/files/{name}", **_gives("application/octet-stream"))
def file(service: Served, id: str, name: str, earlier: bool = False) -> Response:
    """A report, a filled template or a bad batch. `earlier` is from before an extension."""
    return _download(service, id, name, "application/octet-stream", earlier=earlier)


def _download(service: Service, id: str, name: str, media_type: str, *, earlier: bool) -> Response:
    path = find_file(service, service.queue.get(id), name, earlier=earlier)
    headers = {"Content-Disposition": f'attachment; filename="{quote(name)}"'}
    return Response(path.read_bytes(), media_type=media_type, headers=headers)


def _file_route(name: str, media_type: str) -> Callable[..., Response]:
    def fetch(service: Served, id: str) -> Response:
        return _download(service, id, name, media_type, earlier=False)

    return fetch


for _path, (_name, _type) in _FILES.items():
    router.get(f"/sweeps/{{id}}/{_path}", name=f"Fetch {_name}", **_gives(_type))(
        _file_route(_name, _type)
    )
