"""Diagnoses that blame the data, whether a trial met the fault or the scan did."""

import re
from typing import Any

from stabsearch.sweep.causes.case import first_bad_value

_UNSAFE = re.compile(
    r"(log|sqrt|rsqrt|div|reciprocal|acos|asin|atan|pow|std|var|norm|xlogy|cdist|linalgvectornorm)",
    re.IGNORECASE,
)
# Beyond this an operation did not meet a pole; its inputs had blown up.
ORDINARY_SIZE = 1e4
MAX_NAMED = 8


def is_unsafe(origin: dict[str, Any]) -> bool:
    """An operation with a pole or a bounded domain, fed ordinary numbers."""
    operation = origin.get("operation") or ""
    if origin.get("phase") == "update" or "softmax" in operation.lower():
        return False
    # A loss scale makes every gradient large, and a square overflows rather than meets a pole.
    ordinary = (
        origin.get("phase") == "backward" or (origin.get("largest_input") or 0) < ORDINARY_SIZE
    )
    squares = operation == "pow" and origin.get("dtype") == "float16"
    return bool(_UNSAFE.match(operation)) and ordinary and not squares


def known_flaw(origin: dict[str, Any]) -> str | None:
    """What is wrong with the samples, where the failing operation makes it plain."""
    details = origin.get("details") or {}
    if origin.get("phase") == "input":
        return f"{origin['name']} holds NaN or Inf, after your transforms."
    if "input_length" in details:
        return (
            f"A CTC input of length {details['input_length']} is too short for its target of "
            f"length {details['target_length']} (a repeated label needs a blank between)."
        )
    if details.get("no_supervised_token"):
        return "The batch has no supervised token: every label is ignored."
    if origin.get("from_mask") and "row" in details:
        return (
            f"Attention row {details['row']} is fully masked in {origin['module'] or 'the model'}."
        )
    return None


def name_samples(seen: dict[str, Any]) -> str:
    def some(values: list[Any]) -> str:
        more = f" and {len(values) - MAX_NAMED} more" if len(values) > MAX_NAMED else ""
        return ", ".join(map(str, values[:MAX_NAMED])) + more

    if not seen.get("samples"):
        return f"Guilty rows of that batch: {some(seen['rows'])}." if seen.get("rows") else ""
    files = f" ({some(seen['files'])})" if seen.get("files") else ""
    return f"Guilty samples: {some(seen['samples'])}{files}."


def sample_finding(seen: dict[str, Any]) -> str:
    origin = seen.get("origin") or {}
    return f"{known_flaw(origin) or first_bad_value(origin)} {name_samples(seen)}".strip()


def remainder_finding(seen: dict[str, Any], batch_size: int) -> str:
    total, left = seen.get("data_size"), seen["short_batch"]
    why = f": {total:,} samples modulo batch size {batch_size}" if total else ""
    how = (
        f"It raises {seen['error']}"
        if seen.get("error")
        else first_bad_value(seen.get("origin") or {})
    )
    return (
        f"An epoch's last batch has only {left}{why}. Sound samples fail in a batch so small. {how}"
    )
