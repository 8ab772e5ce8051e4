"""Causes that lie in the batch at which a trial failed: its size, or some of its samples."""

from dataclasses import replace

from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import TrialSpec
from stabsearch.core.worker_reports import BadBatch, ScanReport
from stabsearch.diagnosis import findings
from stabsearch.diagnosis.case import TINY, Case
from stabsearch.diagnosis.causes.scope import scope_of, scope_text


def batch_remainder(case: Case) -> Diagnosis | None:
    if not (last := case.replay.remainder):
        return None
    tried = case.tried(case.spec(TINY, drop_last=True), "it was stable", "it still failed")
    case.figures |= {"short_batch": last.size, "data_size": last.data_size}
    return case.diagnosis(
        "batch_remainder",
        findings.remainder_finding(last),
        f"Set `drop_last=True` (tried: {tried}), or use a batch size that leaves another "
        "remainder.",
        {"batch_size": case.cell.batch_size} | scope_of(case, params_only=True, in_the_data=True),
    )


def outliers(case: Case, scan: ScanReport) -> Diagnosis | None:
    found = scan.outliers
    if not found or case.replay.samples_seen.isdisjoint(found.samples):
        return None
    if not case.survives(case.spec(without_samples=tuple(found.samples))):
        return None
    return case.diagnosis(
        "bad_sample",
        findings.outlier_finding(found),
        "Repair or remove them: without them the same trial was stable.",
        phase="input",
        where=found.field,
        samples=found.samples,
    )


def bad_samples(case: Case, scan: ScanReport) -> Diagnosis | None:
    if case.plan.is_attached or (case.facts.launch and not case.replay.batch.size):
        return _bad_batch(case)
    own = case.replay.batch
    origin = case.replay.origin
    result = case.trial.result
    if not (result.phase == "buffer" or findings.known_flaw(origin) or _belongs_to_samples(case)):
        return None
    more = scan.batch or BadBatch()  # the scan may know more of the same kind
    samples = sorted({*own.samples, *more.samples})
    files = sorted({*own.files, *more.files})
    batch = replace(own, samples=samples, files=files)
    if own.samples:
        spec = case.spec(TINY, without_samples=tuple(samples))
        tried = case.tried(
            spec, "without them the same trial was stable", "there are more than these"
        )
    else:
        spec = _without_its_step(case)
        tried = case.tried(
            spec, "without that batch the same trial was stable", "later batches fail too"
        )
    scope = scope_of(case, params_only=True, in_the_data=True)
    size = case.cell.batch_size
    # One supervised token saves a batch, so a larger one really does help.
    if own.whole and origin.no_supervised_token and size < max(case.plan.axes["batch_size"]):
        scope["batch_size"] = size
    case.figures |= {"files": files} if files else {}
    advice = f"{scope_text(scope)} Repair or remove the samples: {tried}."
    if result.phase != "buffer":
        finding = findings.sample_finding(batch, origin)
        return case.diagnosis("bad_sample", finding, advice, scope, samples=samples)
    finding = f"{result.where} was spoilt while the training loss stayed finite. "
    finding += findings.name_samples(batch)
    if not own.rows:
        advice = f"{scope_text(scope)} Look at how that buffer is updated; no fix was tried."
    return case.diagnosis(
        "bad_buffer", finding, advice, scope, samples=samples, phase="buffer", where=result.where
    )


def _bad_batch(case: Case) -> Diagnosis | None:
    """Blame the batch of the failing step, where its samples cannot be tried alone."""
    origin = case.replay.origin
    flaw = findings.known_flaw(origin)
    if findings.is_unsafe(origin) and not flaw:
        return None
    survived = case.survives(_without_its_step(case))
    if not (survived or flaw):
        return None
    tried = findings.how_it_went(
        survived, "without that step the same trial was stable", "later ones fail too"
    )
    scope = scope_of(case, params_only=True, in_the_data=True)
    where = f" ({origin.source})" if flaw and origin.source else ""
    what = f"{flaw.removesuffix('.')}{where}." if flaw else findings.first_bad_value(origin)
    if case.trial.result.phase == "buffer":
        what = f"It spoils {case.trial.result.where}. {what}"
    return case.diagnosis(
        "bad_batch",
        f"The batch of step {case.step} fails, whatever the learning rate. {what}",
        f"{scope_text(scope)} Repair or remove that batch's data: {tried}.",
        scope,
    )


def _without_its_step(case: Case) -> TrialSpec:
    return case.spec(TINY | {"cures.skip_steps": str(case.step)})


def _belongs_to_samples(case: Case) -> bool:
    """Whether a few samples fail, and still do under other initial weights."""
    batch = case.replay.batch
    origin = case.replay.origin
    if not findings.points_at_samples(batch, origin):
        return False
    if case.replay.data_size is None:
        without_it = _without_its_step(case)
        return not findings.is_unsafe(origin) or bool(case.survives(without_it))
    again = [
        case.spec(TINY, steps=1, seed=s, first_batch=batch.indices, trace_step=1) for s in (1, 2)
    ]
    return all(r.replay and r.replay.batch.samples == batch.samples for r in case.run(*again))
