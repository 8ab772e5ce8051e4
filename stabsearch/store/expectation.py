"""What a finished sweep saw its recommended setting do."""

import csv
import io
import json
import math
from pathlib import Path
from typing import Any

from stabsearch.core.axes import AXES
from stabsearch.core.decoding import decode
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import NAMED_FIELDS, OPTIMIZER_PREFIX, flattened
from stabsearch.judging.detector import Expectation

_FIX = "Give the folder of a sweep that recommended a setting, or of a check that said go."


def read_expectation(folder: str | Path) -> Expectation:
    folder = Path(folder)
    try:
        report = json.loads(decode((folder / "report.json").read_bytes()).text)
        table = decode((folder / "trials.csv").read_bytes()).text
        rows = list(csv.DictReader(io.StringIO(table, newline="")))
        if report["format"] != 1:
            raise StabsearchError(f"{folder} was written by a newer stabsearch. Upgrade it.")
        settings = _confirmed_settings(report)
        runs = [row for row in rows if settings and _is_healthy_run_of(row, settings)]
        if not runs:
            raise StabsearchError(f"{folder} has no confirmed setting to learn from. {_FIX}")
        steps = max(int(row["steps"]) for row in runs)
        longest = [row for row in runs if int(row["steps"]) == steps]
        # A run whose warmup was shortened is ahead of the job by the difference.
        lead = int(longest[0].get("job_warmup_steps") or 0) - int(longest[0]["warmup_steps"])
        # The worst healthy run sets each threshold.
        return Expectation(
            first_loss=max(float(row["first_loss"]) for row in longest),
            final_loss=max(float(row["final_loss"]) for row in longest),
            steps=steps + max(0, lead),
        )
    except OSError as error:
        raise StabsearchError(f"Cannot read {error.filename}: {error.strerror}. {_FIX}") from None
    except (ValueError, LookupError, TypeError, AttributeError, csv.Error):
        raise StabsearchError(
            f"The reports in {folder} are damaged. Write them again with `stabsearch report`."
        ) from None


def _confirmed_settings(report: dict[str, Any]) -> dict[str, Any] | None:
    baseline = report.get("baseline") or {}
    passed = baseline["settings"] if baseline.get("verdict") == "go" else None
    settings: dict[str, Any] | None = (
        report["recommended"] or report.get("earlier_recommended") or passed
    )
    return settings


def _is_healthy_run_of(row: dict[str, str], settings: dict[str, Any]) -> bool:
    row = row | {"warmup_steps": row.get("job_warmup_steps") or row["warmup_steps"]}
    texts = {name: settings[name] for name in AXES if name in settings}
    # An option that the settings leave to the workload has an empty cell in their rows.
    texts |= {name: None for name in row if name.startswith(OPTIMIZER_PREFIX)}
    texts |= flattened({field: settings.get(field, {}) for field in NAMED_FIELDS})
    return (
        row["outcome"] == "stable"
        and row.get("miniature") != "True"
        and bool(row["first_loss"] and row["final_loss"])
        and math.isclose(float(row["lr"]), settings.get("lr", float(row["lr"])), rel_tol=1e-6)
        and all(
            row[name].lstrip("'") == ("" if value is None else str(value))
            for name, value in texts.items()
        )
    )
