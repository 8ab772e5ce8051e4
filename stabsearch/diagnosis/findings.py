"""Read what a replay or the scan saw, and put it into words."""

import re
from typing import Any

_UNSAFE = re.compile(
    r"(log|sqrt|rsqrt|div|reciprocal|acos|asin|atan|pow|std|var|norm|xlogy|cdist|linalgvectornorm)",
    re.IGNORECASE,
)
# Beyond this an operation did not meet a pole; its inputs had blown up.
ORDINARY_SIZE = 1e4
MAX_NAMED = 8


def place_of(origin: dict[str, Any]) -> str | None:
    if origin.get("phase") == "update":
        return None  # the trial itself names the parameter
    in_layer = origin.get("phase") == "forward" and origin.get("module")
    place: str | None = origin.get("name") or in_layer or origin.get("operation")
    return place


def facts_of(origin: dict[str, Any]) -> dict[str, Any]:
    keys = ("operation", "module", "source", "dtype", "largest_input")
    return {key: origin[key] for key in keys if origin.get(key)} | (origin.get("details") or {})


def first_bad_value(origin: dict[str, Any]) -> str:
    """A sentence on where the tracer found it."""
    if origin.get("name"):
        return f"The first bad value was already in {origin['name']}."
    if not origin.get("operation"):
        return ""
    module = f" in {origin['module']}" if origin.get("module") else ""
    source = f" ({origin['source']})" if origin.get("source") else ""
    return (
        f"The first bad value came from `{origin['operation']}`{module}, with {origin['dtype']} "
        f"inputs up to {origin['largest_input']:.3g}{source}."
    )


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


def extreme_finding(extreme: dict[str, Any]) -> str:
    return (
        f"{extreme['field']} reaches {extreme['largest']:.3g} where {extreme['typical']:.3g} "
        "is usual."
    )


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
