"""What an exception in a trial means: a lack of memory, a NaN that was refused, or a crash."""

import math
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stabsearch.core.errors import StabsearchError
from stabsearch.core.worker_reports import Phase
from stabsearch.instrument.kernels import sampled_nan
from stabsearch.instrument.sources import (
    explain,
    first_line,
    is_users_file,
    users_line,
    within_closure,
)
from stabsearch.instrument.tensors import has_nan_or_overflow, named_tensors

# Torch raises plain RuntimeErrors for these, so its words are all that tells them apart.
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS|AcceleratorError")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
# Some operations refuse a NaN, so the run ends with their complaint instead of a NaN loss.
_NAMES_NAN = re.compile(r"\b(nans?|isnan|non-?finite)\b", re.IGNORECASE)
_HINTS_AT_NAN = re.compile(r"\binf\b|should be between 0 and 1", re.IGNORECASE)
_COMPLAINTS = (RuntimeError, ValueError, AssertionError, FloatingPointError)
_KERNEL_ASSERTION = re.compile(r"thread: \[[\d,]+\] Assertion `(.*)` failed")
# A sampler's complaint, which names NaN among other things.
_OR_NEGATIVE = re.compile(r"element < 0|entry < 0")
_STANDARD_ERROR = Path("/proc/self/fd/2")
_TAIL_BYTES = 2**16
_log_start = 0
# The phase of a step in which a function of this name runs, ours or torch's.
_PHASES: dict[str, Phase] = {
    "_from_samples": "input",
    "_from_ready": "input",
    "backward": "backward",
    "backward_for": "backward",
    "update": "update",
    "advance": "update",
}


@dataclass(frozen=True, kw_only=True)
class Failure:
    """An exception as plain data, so that a trial's ranks can all come to the same outcome."""

    detail: str
    message: str
    where: str | None
    phase: Phase
    is_refusal: bool
    out_of_memory: bool
    refused_nan: bool
    cuda_error: bool
    # Where it happened on some ranks only, the first of them.
    rank: int | None = None


class SharedError(Exception):
    """One rank's error, as every rank raises it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message or failure.detail)
        self.failure = failure


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, SharedError):
        return error.failure
    stack = traceback.extract_tb(error.__traceback__)
    is_refusal = isinstance(error, StabsearchError)
    ours = (frame.name for frame in within_closure(stack) if not is_users_file(frame.filename))
    # An assertion is reported by whichever call comes next, and that may be cuBLAS's.
    cuda_error = bool(_CUDA_ERROR.search(repr(error)))
    asserted = _failed_assertion() if cuda_error else None
    return Failure(
        detail=explain(error) + (f"\nA kernel asserted: {asserted}" if asserted else ""),
        message="" if is_refusal else first_line(error),
        where=users_line(stack),
        phase=next((_PHASES[name] for name in ours if name in _PHASES), "forward"),
        is_refusal=is_refusal,
        out_of_memory=isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error))),
        refused_nan=_refuses_a_nan(error, asserted),
        cuda_error=cuda_error,
    )


def _refuses_a_nan(error: BaseException, asserted: str | None) -> bool:
    """Whether a NaN set the error off. A complaint that may be about anything else, such as a
    value out of range or an option named "inf", needs a witness."""
    if isinstance(error, RuntimeError) and sampled_nan():
        return True
    if _OR_NEGATIVE.search(asserted or str(error)):
        return False
    if asserted:
        return bool(_NAMES_NAN.search(asserted))
    named = _NAMES_NAN.search(str(error))
    hinted = _HINTS_AT_NAN.search(str(error))
    if not (isinstance(error, _COMPLAINTS) and (named or hinted)):
        return False
    if named and not isinstance(error, ValueError):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        held = list(frame.f_locals.values())
        # A long list is a data set, not the value that was refused.
        held = [each for each in held if not (isinstance(each, list) and len(each) > 1000)]
        if any(isinstance(each, float) and math.isnan(each) for each in held):
            return True
        with suppress(RuntimeError):
            if any(has_nan_or_overflow(tensor) for _, tensor in named_tensors(held)):
                return True
    return "convert float NaN" in str(error)


def skip_earlier_assertions() -> None:
    """Ignore what the worker's log holds so far, which has earlier workers' assertions too."""
    global _log_start
    with suppress(OSError):
        _log_start = _STANDARD_ERROR.stat().st_size


def _failed_assertion() -> str | None:
    """Read a kernel's failed assertion from the worker's log, where CUDA prints it."""
    with suppress(OSError):
        if _STANDARD_ERROR.is_file():
            with _STANDARD_ERROR.open("rb") as log:
                log.seek(max(_log_start, _STANDARD_ERROR.stat().st_size - _TAIL_BYTES))
                found: list[str] = _KERNEL_ASSERTION.findall(log.read().decode(errors="replace"))
                return found[-1] if found else None
    return None
