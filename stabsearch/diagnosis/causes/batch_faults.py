"""Causes that lie in the batch at which a trial failed: its size, or some of its samples."""

from typing import Any

from stabsearch.core.summary import Diagnosis
from stabsearch.diagnosis.case import TINY, Case
from stabsearch.diagnosis.causes.scope import scope_of, scope_text
from stabsearch.diagnosis.findings import (
    is_unsafe,
    known_flaw,
    name_samples,
    remainder_finding,
    sample_finding,
)


def batch_remainder(case: Case) -> Diagnosis | None:
    if "short_batch" not in case.seen:
        return None
    cured = case.survives(case.spec(TINY, drop_last=True))
    case.evidence |= {key: case.seen[key] for key in ("short_batch", "data_size")}
    return case.diagnosis(
        "batch_remainder",
        remainder_finding(case.seen, case.cell.batch_size),
        f"Set `drop_last=True` (tried: it {'was stable' if cured else 'still failed'}), or use a "
        "batch size that leaves another remainder.",
        rules_out={"batch_size": case.cell.batch_size} | scope_of(case, params_only=True),
    )


def bad_samples(case: Case, scan: dict[str, Any]) -> Diagnosis | None:
    seen, origin, in_buffer = dict(case.seen), case.origin, case.trial.result.phase == "buffer"
    if not (in_buffer or known_flaw(origin) or _belongs_to_samples(case)):
        return None
    found = scan.get("fault") or {}
    for key in ("samples", "files"):  # the scan may know more of the same kind
        seen[key] = sorted({*seen.get(key, []), *found.get(key, [])})
    if case.seen.get("samples"):
        cured = case.survives(case.spec(TINY, without_samples=tuple(seen["samples"])))
        tried = "without them the same trial was stable" if cured else "there are more than these"
    else:
        cured = case.survives(case.spec(TINY, without_step=case.step))
        tried = (
            "without that batch the same trial was stable" if cured else "later batches fail too"
        )
    rules_out = scope_of(case, params_only=True)
    if seen.get("whole_batch") and origin.get("details", {}).get("no_supervised_token"):
        # One supervised token saves a batch, so a larger one really does help.
        larger = case.cell.batch_size < max(case.runner.plan.axes["batch_size"])
        rules_out |= {"batch_size": case.cell.batch_size} if larger else {}
    case.evidence |= {"files": seen["files"]} if seen["files"] else {}
    fields: dict[str, Any] = {"samples": seen["samples"], "rules_out": rules_out}
    advice = f"{scope_text(rules_out)} Repair or remove the samples: {tried}."
    if not in_buffer:
        return case.diagnosis("bad_sample", sample_finding(seen), advice, **fields)
    buffer = case.trial.result.detail.partition(" in ")[2]
    finding = f"{buffer} was spoilt while the training loss stayed finite. {name_samples(seen)}"
    if not seen.get("rows"):
        advice = f"{scope_text(rules_out)} Look at how that buffer is updated; no fix was tried."
    return case.diagnosis(
        "bad_buffer", finding.strip(), advice, phase="buffer", where=buffer, **fields
    )


def _belongs_to_samples(case: Case) -> bool:
    """A few samples fail, and still do under other initial weights."""
    seen = case.seen
    few = 0 < len(seen.get("rows", [])) <= max(1, seen.get("batch_rows", 0) // 4)
    if not few or (case.origin.get("phase") == "backward" and is_unsafe(case.origin)):
        return False
    if seen["data_size"] is None:
        return not is_unsafe(case.origin) or case.survives(case.spec(TINY, without_step=case.step))
    batch = tuple(seen["batch_samples"])
    specs = [case.spec(TINY, steps=1, seed=s, first_batch=batch, trace_step=1) for s in (1, 2)]
    return all(result.findings.get("samples") == seen["samples"] for result in case.run(*specs))
