"""The routes that serve the page alone. Their shapes are not promised."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from stabsearch.service import form
from stabsearch.service.context import Served
from stabsearch.service.estimate import estimate
from stabsearch.service.extension import budget_to_raise, extended
from stabsearch.service.files import files_in
from stabsearch.service.models import Kind, Overrides
from stabsearch.service.views import sweep_view

router = APIRouter(prefix="/api/page", include_in_schema=False)


class Typed(BaseModel):
    fields: dict[str, str] = Field(max_length=200)


class Draft(Typed):
    workload: str
    kind: Kind


class Reading(BaseModel):
    """What typed fields come to. An error that belongs to no field has the key ""."""

    set: Overrides
    errors: dict[str, str]
    estimate: str = ""


def _reading(typed: Typed, overrides: Overrides, errors: dict[str, str], cost: str) -> Reading:
    """The field stands beside its error, which therefore need not name it."""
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
        name: {"run": form.fields_of(workload, "run"), "check": form.fields_of(workload, "check")}
        for name, workload in service.workloads.items()
    }


@router.post("/drafts")
def read_draft(service: Served, draft: Draft) -> Reading:
    overrides, errors = form.read_fields(draft.fields)
    vetting = service.workload(draft.workload).vet(overrides, draft.kind)
    errors = vetting.problems | dict.fromkeys(vetting.missing, "A check needs this.") | errors
    cost = estimate(vetting.plan) if vetting.plan and not errors else ""
    return _reading(draft, overrides, errors, cost)


@router.get("/sweeps/{id}")
def sweep_page(service: Served, id: str) -> dict[str, Any]:
    sweep = service.queue.get(id)
    earlier = service.earlier_summary(sweep)
    folder = service.queue.earlier_folder(id) if earlier else service.queue.folder(id)
    workload = service.workloads.get(sweep.workload)
    summary = service.summary(sweep)
    seconds = summary.cost.seconds if summary else 0.0
    key = budget_to_raise(workload, sweep, seconds) if workload and sweep.has_ended else None
    return sweep_view(sweep, summary, earlier) | {
        "files": files_in(folder) if earlier or sweep.has_ended else [],
        "earlier": bool(earlier),
        "extension": key and form.field_of(key, None),
    }


@router.post("/sweeps/{id}/drafts")
def read_extension(service: Served, id: str, typed: Typed) -> Reading:
    sweep, (changes, errors) = service.queue.get(id), form.read_fields(typed.fields)
    found = extended(service.workload(sweep.workload), sweep, service.summary(sweep), changes)
    errors = errors or found.vetting.problems
    if found.why_nothing and not errors:  # the page's form has one field
        errors = {next(iter(typed.fields), ""): found.why_nothing}
    return _reading(typed, changes, errors, found.adds)
