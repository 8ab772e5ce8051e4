"""Keep torch's warnings for the report, each with the user's line that led to it."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stabsearch.core.torch_warnings import once_each, warning_line
from stabsearch.instrument.sources import is_torchs_file, users_line

# Not `warnings.__file__`: from Python 3.14 that only imports these functions.
_WARNINGS_FILE = warnings.formatwarning.__code__.co_filename


@contextmanager
def keeping_warnings(kept: list[str]) -> Iterator[None]:
    """Add torch's warnings to `kept`. They are still printed, and the user's filters hold."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def keep(message: Any, category: type[Warning], *where: Any) -> None:
            show(message, category, *where)
            stack = [f for f in traceback.extract_stack()[:-1] if f.filename != _WARNINGS_FILE]
            # Those from C++ surface in whichever line called the operation.
            is_torchs = is_torchs_file(stack[-1].filename) or "Triggered internally" in str(message)
            if is_torchs and issubclass(category, UserWarning | RuntimeWarning):
                kept[:] = once_each([*kept, warning_line(str(message), users_line(stack))])

        warnings.showwarning = keep  # type: ignore[assignment]
        yield
