"""Read what a replay or the scan saw, and put it into words."""

import re
from collections.abc import Sequence
from typing import Any

from stabsearch.core.worker_reports import BadBatch, Origin, Outliers, Remainder

_UNSAFE = re.compile(
    r"(log|sqrt|rsqrt|div|reciprocal|acos|asin|atan|pow|std|var|norm|xlogy|cdist|linalgvectornorm"
    r"|(linalg_?)?(svd|eig|cholesky|inv|solve|slogdet|det|qr|pinv))",
    re.IGNORECASE,
)
# Beyond this an operation did not meet a singularity; its inputs had blown up.
ORDINARY_SIZE = 1e4
MAX_NAMED = 8
AVOID_SINGULARITY = (
    "Keep that operation's input away from its singularity, with an epsilon or a clamp"
)


def as_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def how_it_went(survived: bool | None, cured: str, failed: str) -> str:
    """Choose the words for a run that tried a cure. `survived` is None if it was cut off."""
    if survived is None:
        return "the replay that tried it was cut off"
    return cured if survived else failed


def place_of(origin: Origin) -> str | None:
    if origin.phase == "update":
        return None  # the trial itself names the parameter
    return origin.name or (origin.module if origin.phase == "forward" else None) or origin.operation


def facts_of(origin: Origin) -> dict[str, Any]:
    said_elsewhere = ("phase", "name", "is_mask", "from_mask")
    known = {name: value for name, value in vars(origin).items() if value not in (None, "")}
    return {name: value for name, value in known.items() if name not in said_elsewhere}


def first_bad_value(origin: Origin) -> str:
    """A sentence on where the tracer found it."""
    if origin.name:
        return f"The first bad value was already in {origin.name}."
    if not origin.operation:
        return ""
    module, source = _module_and_line(origin)
    return (
        f"The first bad value came from `{origin.operation}`{module}, with {origin.dtype} "
        f"inputs up to {origin.largest_input:.3g}{source}."
    )


def swallowed_finding(origin: Origin) -> str:
    module, source = _module_and_line(origin)
    return (
        f"`{origin.operation}`{module} overflows fp16, from inputs up to "
        f"{origin.largest_input:.3g}{source}. The Inf is swallowed before it reaches the loss."
    )


def _module_and_line(origin: Origin) -> tuple[str, str]:
    module = f" in {origin.module}" if origin.module else ""
    return module, f" ({origin.source})" if origin.source else ""


def is_unsafe(origin: Origin) -> bool:
    """Whether it is an operation with a singularity or a bounded domain, fed ordinary numbers."""
    operation = origin.operation or ""
    if origin.phase == "update" or "softmax" in operation.lower():
        return False
    # A loss scale makes every gradient large. A square overflows, and has no singularity.
    ordinary = origin.phase == "backward" or (origin.largest_input or 0) < ORDINARY_SIZE
    squares = operation == "pow" and origin.dtype == "float16"
    return bool(_UNSAFE.match(operation)) and ordinary and not squares


def points_at_samples(batch: BadBatch, origin: Origin) -> bool:
    """Whether only a few fail, and not at a gradient's singularity, which any could meet."""
    return batch.few_rows and not (origin.phase == "backward" and is_unsafe(origin))


def known_flaw(origin: Origin) -> str | None:
    """What is wrong with the samples, where the failing operation makes it plain."""
    if origin.phase == "input":
        return f"{origin.name} holds NaN or Inf, after your transforms."
    if origin.input_length is not None:
        return (
            f"A CTC input of length {origin.input_length} is too short for its target of "
            f"length {origin.target_length} (a repeated label needs a blank between)."
        )
    if origin.no_supervised_token:
        return "The batch has no supervised token: every label is ignored."
    if origin.from_mask and origin.row is not None:
        return f"Attention row {origin.row} is fully masked in {origin.module or 'the model'}."
    return None


def name_samples(batch: BadBatch) -> str:
    if batch.samples:
        noun = "samples at indices" if batch.samples[1:] else "sample at index"
        files = f" ({some(batch.files)})" if batch.files else ""
        return f"Look at the {noun} {some(batch.samples)} of the dataset{files}."
    noun = "rows" if batch.rows[1:] else "row"
    return f"Look at {noun} {some(batch.rows)} of that batch." if batch.rows else ""


def name_rank(rank: int | None) -> str:
    return "" if rank is None else f"It arose on rank {rank}."


def some(values: Sequence[object]) -> str:
    more = f" and {len(values) - MAX_NAMED} more" if len(values) > MAX_NAMED else ""
    return ", ".join(map(str, values[:MAX_NAMED])) + more


def sample_finding(batch: BadBatch, origin: Origin) -> str:
    return f"{known_flaw(origin) or first_bad_value(origin)} {name_samples(batch)}".strip()


def outlier_finding(found: Outliers) -> str:
    sizes = f"{found.field} reaches {found.largest:.3g} where {found.typical:.3g} is usual."
    return f"{sizes} {name_samples(BadBatch(samples=found.samples))}".strip()


def remainder_finding(last: Remainder) -> str:
    total = last.data_size
    why = f": {total:,} samples modulo batch size {last.batch_size}" if total else ""
    how = f"It raises {last.error}" if last.error else first_bad_value(last.origin)
    return (
        f"An epoch's last batch has only {last.size}{why}. Sound samples fail in a batch so "
        f"small. {how}"
    )
