"""Pass a cell's optimizer options to the hook in a script, and read what the hook saw."""

import json
from pathlib import Path

from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.core.worker_reports import OptimizerReport
from stabsearch.hook.optimizer import VARIABLE

_LOG = "optimizers.jsonl"


def optimizer_environment(spec: TrialSpec, scratch: Path) -> dict[str, str]:
    cell = spec.settings.cell
    if not (cell.optimizer or spec.kind is Kind.PREFLIGHT):
        return {}
    return {VARIABLE: json.dumps({"values": dict(cell.optimizer), "log": str(scratch / _LOG)})}


def read_optimizer_report(scratch: Path) -> OptimizerReport:
    """Merge the lines of every optimizer and process. It is empty if the hook saw no step."""
    log = scratch / _LOG
    lines = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def merged(key: str) -> list[str]:
        return list(dict.fromkeys(name for line in lines for name in line[key]))

    return OptimizerReport(
        classes=merged("classes"), options=merged("options"), rewritten=merged("rewritten")
    )
