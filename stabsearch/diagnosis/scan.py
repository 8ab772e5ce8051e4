"""Ask a worker to survey the data before the search, and turn what it finds into diagnoses."""

from dataclasses import dataclass, field, replace
from typing import Any

from stabsearch.config.plan import safest
from stabsearch.core.experiment import Experiment, ScanRequest
from stabsearch.core.settings import PARAM_PREFIX, Cell, describe
from stabsearch.core.summary import DataScan, Diagnosis
from stabsearch.core.trial import Kind
from stabsearch.diagnosis.case import TINY_RATE
from stabsearch.diagnosis.findings import (
    extreme_finding,
    facts_of,
    first_bad_value,
    is_unsafe,
    known_flaw,
    name_samples,
    place_of,
    remainder_finding,
    sample_finding,
)
from stabsearch.mapping.evidence import Territory
from stabsearch.sweep.runner import Runner


@dataclass(kw_only=True)
class Scan:
    findings: dict[str, Any] = field(default_factory=dict)
    coverage: DataScan | None = None
    diagnoses: list[Diagnosis] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def scan_data(runner: Runner, territory: Territory) -> Scan:
    plan, cells = runner.plan, territory.targets
    if plan.scan_seconds == 0:
        return Scan()
    runner.begin("Scanning the data")
    sizes = sorted({cell.batch_size for cell in cells})
    precision = safest([cell.precision for cell in cells])
    # In fp32, so that what it finds is the data's fault and not the precision's.
    cell = cells[0].changed({"batch_size": sizes[0], "precision": "fp32"})
    found = _survey(runner, cell, sizes)
    if not found and precision != "fp32":  # the model may not fit in fp32
        found = _survey(runner, cell := cell.changed({"precision": precision}), sizes)
    if not found:
        return Scan()
    total = found["total"]
    scan = Scan(
        findings=found,
        coverage=DataScan(
            total=total,
            scanned=found["scanned"],
            forwarded=found["forwarded"],
            share=total and round(found["scanned"] / total, 4),
        ),
    )
    if (fault := found.get("fault")) and _is_the_datas_fault(fault):
        scan.diagnoses.append(_bad_samples(fault, _params_to_blame(runner, cell, sizes, "fault")))
    else:
        found.pop("fault", None)
    if found["remainders"]:
        params = _params_to_blame(runner, cell, sizes, "remainders")
        scan.diagnoses += [_remainder(each, params) for each in found["remainders"]]
    if (extreme := found["extreme"]) and not scan.diagnoses:
        suspects = name_samples(extreme).replace("Guilty", "Look at")
        scan.warnings.append(f"{extreme_finding(extreme)} {suspects}".strip())
    if found["evaluation"].get("finite") is False:
        scan.warnings.append(
            "In evaluation mode the loss is not finite, though in training it is. "
            + first_bad_value(found["evaluation"]["origin"] or {})
        )
    return scan


def _survey(runner: Runner, cell: Cell, sizes: list[int]) -> dict[str, Any] | None:
    plan = runner.plan
    seconds = plan.scan_seconds
    if plan.budget_seconds:
        seconds = min(seconds or plan.budget_seconds, plan.budget_seconds / 10)
    survey = ScanRequest(
        seconds=seconds,
        max_batches=plan.job_steps,
        max_forward=None if plan.scan_forward else plan.trial_steps,
        batch_sizes=tuple(sizes),
    )
    spec = replace(
        runner.spec(cell.at(TINY_RATE), Kind.DIAGNOSIS, 0), experiment=Experiment(survey=survey)
    )
    findings = runner.probe([spec])[0].findings
    return findings if "scanned" in findings else None


def _is_the_datas_fault(fault: dict[str, Any]) -> bool:
    """Anything less plain is left to the trials, which can be experimented on."""
    origin = fault.get("origin") or {}
    if (origin.get("details") or {}).get("no_supervised_token"):
        return False  # it depends on which samples share a batch
    if fault["whole_batch"] and fault["batch_rows"] > 2 and origin.get("phase") != "input":
        return False  # neighbours in sorted data may make a batch that shuffling never would
    few = len(fault["rows"]) <= max(1, fault["batch_rows"] // 4)
    in_gradient = origin.get("phase") == "backward" and is_unsafe(origin)
    return bool(
        known_flaw(origin) or fault["buffer"] or (few and fault["rows"] and not in_gradient)
    )


def _params_to_blame(runner: Runner, cell: Cell, sizes: list[int], key: str) -> dict[str, Any]:
    """The cell's params without which the survey no longer finds `key`."""
    return {
        axis: own
        for axis, own in cell.axes().items()
        if axis.startswith(PARAM_PREFIX)
        and any(
            not (_survey(runner, cell.changed({axis: value}), sizes) or {key: True}).get(key)
            for value in [each for each in runner.plan.axes[axis] if each != own][-3:]
        )
    }


def _bad_samples(fault: dict[str, Any], rules_out: dict[str, Any]) -> Diagnosis:
    origin, buffer = fault["origin"] or {}, fault["buffer"]
    finding = f"They spoil {buffer}. {name_samples(fault)}" if buffer else sample_finding(fault)
    verdict = f"It happens with {describe(rules_out)}." if rules_out else "No setting will help."
    return Diagnosis(
        cause="bad_buffer" if buffer else "bad_sample",
        phase="buffer" if buffer else origin.get("phase"),
        where=buffer or place_of(origin),
        samples=fault["samples"],
        fixable_by_settings=bool(rules_out),
        finding=f"The scan of the data found samples that fail on untrained weights. {finding}",
        advice=f"{verdict} Repair or remove the samples: the rest of their batch is sound.",
        ruled_out=["the rate and the precision (it fails in fp32 before any update)"],
        evidence=facts_of(origin) | ({"files": fault["files"]} if fault["files"] else {}),
        rules_out=rules_out,
    )


def _remainder(found: dict[str, Any], params: dict[str, Any]) -> Diagnosis:
    origin = found.get("origin") or {}
    return Diagnosis(
        cause="batch_remainder",
        phase=origin.get("phase"),
        step=found["step"],
        where=place_of(origin),
        fixable_by_settings=True,
        finding=remainder_finding(found, found["batch_size"]),
        advice="Set `drop_last=True`, or use a batch size that leaves another remainder: a full "
        "batch of the same samples was sound.",
        evidence=facts_of(origin) | {key: found[key] for key in ("short_batch", "data_size")},
        rules_out={"batch_size": found["batch_size"]} | params,
    )
