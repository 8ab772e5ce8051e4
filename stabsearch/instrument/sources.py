"""Tell the user's code from ours and from libraries, and report errors in its terms."""

import contextlib
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch

import stabsearch
from stabsearch.core.errors import StabsearchError

_OURS = Path(stabsearch.__file__).parent
_TORCH = Path(torch.__file__).parent
_LOOP = "runners/factory/loop.py"
STEPPER_FILE = str(_OURS / "runners/factory/stepper.py")
_LIBRARIES = (str(_TORCH.parent), sysconfig.get_path("stdlib"))


def is_users_file(filename: str) -> bool:
    path = Path(filename)
    if path.is_relative_to(_OURS):
        return path.parent.name == "demo"
    return not (is_torchs_file(filename) or filename.startswith(("<frozen", contextlib.__file__)))


def is_torchs_file(filename: str) -> bool:
    return Path(filename).is_relative_to(_TORCH)


def users_line(stack: Sequence[traceback.FrameSummary]) -> str | None:
    """The innermost line below our loop: of the user's own code, or else of a library's."""
    ours = [at for at, frame in enumerate(stack) if Path(frame.filename) == _OURS / _LOOP]
    frames = [f for f in stack[ours[0] if ours else 0 :] if is_users_file(f.filename)]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not frames:
        return None
    frame = (own or frames)[-1]
    if not frame.line:  # a notebook's function travels without its source
        return f"{frame.name}(), line {frame.lineno}"
    return f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}"


def first_line(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"It called sys.exit({error.code!r})."
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")


def explain(error: BaseException) -> str:
    """The error, under the frames of the user's own code and none of ours."""
    if isinstance(error, StabsearchError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    lines = traceback.format_list(frames[-6:]) + traceback.format_exception_only(error)
    return "".join(lines).rstrip()


def call_closure(closure: Callable[[], Any]) -> Any:
    """Marks the stack: what runs in an optimizer's closure is no part of its update."""
    return closure()


def within_closure(stack: Sequence[FrameSummary]) -> Sequence[FrameSummary]:
    """The frames inside the innermost closure, or all of them."""
    marks = [at for at, frame in enumerate(stack) if frame.name == call_closure.__name__]
    return stack[marks[-1] :] if marks else stack
