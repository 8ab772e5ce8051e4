"""Have a worker scan the data before the search, and turn what it finds into diagnoses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stabsearch.config.plan import Plan, safest
from stabsearch.core.experiment import Experiment, ScanRequest
from stabsearch.core.settings import Cell, describe
from stabsearch.core.summary import DataScan, Diagnosis
from stabsearch.core.trial import Kind, TrialResult
from stabsearch.core.worker_reports import BadBatch, Remainder, ScanReport
from stabsearch.diagnosis import findings
from stabsearch.diagnosis.case import TINY_RATE, Probe, Scope
from stabsearch.diagnosis.causes.scope import NO_SETTING, axes_to_blame, params_of
from stabsearch.mapping.space import Space

# `scan.forward` may take this much of a budget that the user set.
WHOLE_SCAN_SHARE = 0.3


@dataclass(kw_only=True)
class Scan:
    report: ScanReport = field(default_factory=ScanReport)
    coverage: DataScan | None = None
    diagnoses: list[Diagnosis] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def scan_data(space: Space, probe: Probe) -> Scan:
    plan = space.plan
    sizes = sorted({cell.batch_size for cell in space.targets})
    precision = safest([cell.precision for cell in space.targets])

    def scan_in(cell: Cell) -> TrialResult:
        spec = plan.spec(cell.at(TINY_RATE), Kind.DIAGNOSIS, 0)
        return probe([replace(spec, experiment=Experiment(scan=_request(plan, sizes)))])[0]

    def params_behind(finding: Callable[[ScanReport], object]) -> Scope:
        """The cell's params without which the scan no longer finds it."""

        def any_is_sound(changes: list[Scope]) -> bool:
            reports = (scan_in(cell.changed(change)).scan for change in changes)
            return any(report and not finding(report) for report in reports)

        return axes_to_blame(plan, params_of(cell), any_is_sound)

    # In fp32, so that what it finds is the data's fault and not the precision's.
    cell = space.targets[0].changed({"batch_size": sizes[0], "precision": "fp32"})
    result = scan_in(cell)
    if not result.scan and precision != "fp32":  # the model may not fit in fp32
        cell = cell.changed({"precision": precision})
        result = scan_in(cell)
    if not result.outcome.is_evidence:
        return Scan(warnings=[f"The data was not scanned: it ended in {result.outcome}."])
    if not (report := result.scan):
        return Scan()
    share = report.total and round(report.scanned / report.total, 4)
    coverage = DataScan(
        total=report.total, scanned=report.scanned, forwarded=report.forwarded, share=share
    )
    scan = Scan(report=report, coverage=coverage)
    if report.batch and _is_the_datas_fault(report, report.batch):
        scope = params_behind(lambda other: other.batch)
        scan.diagnoses.append(_bad_samples(report, report.batch, scope, cell.precision))
    else:
        report.batch = None
    if report.remainders:
        scope = params_behind(lambda other: other.remainders)
        scan.diagnoses += [_remainder(each, scope) for each in report.remainders]
    if report.outliers and not scan.diagnoses:
        scan.warnings.append(findings.outlier_finding(report.outliers))
    if origin := report.origin_in_evaluation:
        said = "In evaluation mode the loss is not finite, though in training it is."
        scan.warnings.append(f"{said} {findings.first_bad_value(origin)}")
    return scan


def scanned_batches(plan: Plan) -> int | None:
    """The most batches that the model is run on, or None for all of them."""
    if not plan.scan_forward:
        return plan.trial_steps // 4 if plan.share else plan.trial_steps
    if plan.budget_share:
        return int(WHOLE_SCAN_SHARE * plan.budget_share * plan.job_steps)
    return None


def _request(plan: Plan, sizes: list[int]) -> ScanRequest:
    seconds = plan.scan_seconds
    if plan.budget_seconds:
        seconds = min(seconds or plan.budget_seconds, plan.budget_seconds / 10)
    return ScanRequest(
        seconds=seconds,
        max_batches=plan.steps_of_job(plan.mapped_cells[0].changed({"batch_size": sizes[0]})),
        max_forward=scanned_batches(plan),
        batch_sizes=tuple(sizes),
    )


def _is_the_datas_fault(report: ScanReport, batch: BadBatch) -> bool:
    """Whether that is plain. Anything less is left to trials, which can be experimented on."""
    origin = report.origin
    if origin.no_supervised_token:
        return False  # it depends on which samples share a batch
    if batch.whole and batch.size > 2 and origin.phase != "input":
        return False  # neighbours in sorted data may make a batch that shuffling never would
    return bool(
        findings.known_flaw(origin) or report.buffer or findings.points_at_samples(batch, origin)
    )


def _bad_samples(report: ScanReport, batch: BadBatch, scope: Scope, precision: str) -> Diagnosis:
    origin = report.origin
    buffer = report.buffer
    finding = findings.sample_finding(batch, origin)
    if buffer:
        finding = f"They spoil {buffer}. {findings.name_samples(batch)}"
    finding = f"{finding} {findings.name_rank(report.rank)}".strip()
    verdict = f"It happens with {describe(scope)}." if scope else NO_SETTING
    ruled_out = (
        "the learning rate and the precision" if precision == "fp32" else "the learning rate"
    )
    return Diagnosis(
        cause="bad_buffer" if buffer else "bad_sample",
        phase="buffer" if buffer else origin.phase,
        where=buffer or findings.place_of(origin),
        rank=report.rank,
        samples=batch.samples,
        fixable_by_settings=bool(scope),
        finding=f"The scan of the data found samples that fail on untrained weights. {finding}",
        advice=f"{verdict} Repair or remove the samples: the rest of their batch is sound.",
        ruled_out=[f"{ruled_out} (it fails in {precision} before any update)"],
        evidence=findings.facts_of(origin) | ({"files": batch.files} if batch.files else {}),
        rules_out=scope,
    )


def _remainder(last: Remainder, params: Scope) -> Diagnosis:
    figures = {"short_batch": last.size, "data_size": last.data_size}
    return Diagnosis(
        cause="batch_remainder",
        phase=last.origin.phase,
        step=(last.data_size or 0) // last.batch_size + 1,
        where=findings.place_of(last.origin),
        fixable_by_settings=True,
        finding=findings.remainder_finding(last),
        advice="Set `drop_last=True`, or use a batch size that leaves another remainder: a full "
        "batch of the same samples was sound.",
        evidence=findings.facts_of(last.origin) | figures,
        rules_out={"batch_size": last.batch_size} | params,
    )
