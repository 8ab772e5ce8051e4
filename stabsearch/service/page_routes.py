"""The routes that serve the page alone. Their shapes are not promised."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from stabsearch.service import form
from stabsearch.service.context import Served, Service
from stabsearch.service.estimate import estimate
from stabsearch.service.extension import budget_to_raise, extended
from stabsearch.service.files import files_in
from stabsearch.service.models import FormField, Kind, Overrides, Sweep
from stabsearch.service.views import sweep_view

router = APIRouter(prefix="/api/page", include_in_schema=False)
_NAMES = {"run": "sweep", "check": "check", "rescue": "rescue"}


class Typed(BaseModel):
    fields: dict[str, str] = Field(max_length=200)


class Draft(Typed):
    workload: str
    kind: Kind


class Reading(BaseModel):
    """What typed fields come to. An error that belongs to no field has the key ""."""

    set: Overrides
    within: int | None = None
    errors: dict[str, str]
    # The fields whose only error is that they are yet to be filled in.
    awaited: list[str] = []
    estimate: str = ""


def _reading(typed: Typed, overrides: Overrides, errors: dict[str, str], cost: str) -> Reading:
    """Put each error beside its field, which the message then need not name."""
    placed: dict[str, str] = {}
    for key, message in errors.items():
        inner = (name for name in typed.fields if f"{key}.".startswith(f"{name}."))
        field = max(inner, key=len, default="")
        message = message.removeprefix(f"{key}: ") if field else message
        placed[field] = f"{placed.get(field, '')} {message}".strip()
    return Reading(set=overrides, errors=placed, estimate="" if errors else cost)


@router.get("/forms")
async def forms(service: Served) -> dict[str, Any]:
    return {
        name: {kind: form.fields_of(workload, kind) for kind in workload.kinds}
        for name, workload in service.workloads.items()
    }


@router.post("/drafts")
def read_draft(service: Served, draft: Draft) -> Reading:
    overrides, errors = form.read_fields(draft.fields)
    within = form.take_within(overrides, errors)
    vetting = service.workload(draft.workload).vet(overrides, draft.kind, within)
    missing = [key for key in vetting.missing if key not in errors]
    errors = (
        vetting.problems | dict.fromkeys(missing, f"A {_NAMES[draft.kind]} needs this.") | errors
    )
    cost = ""
    if vetting.plan and not errors:
        cost = estimate(vetting.plan, knows_length=vetting.knows_length)
    reading = _reading(draft, overrides, errors, cost)
    return reading.model_copy(update={"within": within, "awaited": missing})


@router.get("/sweeps/{id}")
def sweep_page(service: Served, id: str) -> dict[str, Any]:
    sweep = service.queue.get(id)
    earlier = service.earlier_summary(sweep)
    folder = service.queue.earlier_folder(id) if earlier else service.queue.folder(id)
    return sweep_view(sweep, service.summary(sweep), earlier) | {
        "files": files_in(folder) if earlier or sweep.has_ended else [],
        "earlier": bool(earlier),
        "extension": _extension_fields(service, sweep),
    }


def _extension_fields(service: Service, sweep: Sweep) -> list[FormField] | None:
    workload = service.workloads.get(sweep.workload)
    if not (workload and sweep.has_ended):
        return None
    budget = budget_to_raise(workload, sweep, service.plan(sweep))
    if not budget:
        return None
    settings = workload.info().settings | sweep.set
    return [form.field_of(key, settings[key]) for key in (budget, "budget.time")]


@router.post("/sweeps/{id}/drafts")
def read_extension(service: Served, id: str, typed: Typed) -> Reading:
    sweep = service.queue.get(id)
    changes, errors = form.read_fields(typed.fields)
    workload = service.workload(sweep.workload)
    found = extended(workload, sweep, service.summary(sweep), changes, service.plan(sweep))
    errors = errors or found.vetting.problems
    awaited = []
    if found.why_nothing and not errors:
        budget = next(iter(typed.fields), "")
        errors = {budget: found.why_nothing}
        awaited = [] if changes else [budget]
    return _reading(typed, changes, errors, found.adds).model_copy(update={"awaited": awaited})
