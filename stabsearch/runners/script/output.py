"""What a script said beside its losses: its warnings, and how it ended."""

import re
from pathlib import PurePath

from stabsearch.core.torch_warnings import once_each, warning_line
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.processes.supervisor import OUTSIDE_SIGNALS

TAIL_BYTES = 16_000
LAST_LINES = 12
_WARNING = re.compile(r"([^\s:]{1,300}):(\d+): UserWarning: (.*)\n")
# Under torchrun each line starts with its rank.
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n((?: .*\n)+)(\S.*)")
_EARLY_STOPPING = re.compile(r"early[ _-]?stop|stop(ping|ped) early", re.IGNORECASE)
_DENIED = re.compile(
    r"Permission denied|PermissionDenied|readonly database|unable to open database"
)
_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Output:
    def __init__(self) -> None:
        self._tail = b""
        self.warnings: list[str] = []

    def feed(self, chunk: bytes) -> None:
        unfinished = self._tail.rpartition(b"\n")[2]
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        if b"UserWarning" in (lines := unfinished + chunk):
            found = _WARNING.findall(_text(lines))
            new = [warning_line(text, _place(path, line)) for path, line, text in found]
            self.warnings = once_each([*self.warnings, *new])

    @property
    def last_lines(self) -> str:
        return "\n".join(filter(str.strip, _text(self._tail).splitlines()[-LAST_LINES:]))

    @property
    def stopped_early(self) -> bool:
        return bool(_EARLY_STOPPING.search(self.last_lines))

    @property
    def was_denied_a_write(self) -> bool:
        return bool(_DENIED.search(f"{self.last_lines} {self.exception[0]}"))

    @property
    def exception(self) -> tuple[str, str | None]:
        """The first line of what it raised, and the innermost line of its own code."""
        tracebacks = _TRACEBACK.findall(_text(self._tail))
        # A launcher adds a traceback of its own, which runs through libraries alone.
        for frames, message in reversed(tracebacks):
            own = [
                (path, line)
                for path, line in _FRAME.findall(frames)
                if path.endswith(".py")
                and not re.search("-packages/|/stabsearch/(hook|instrument|runners)/", path)
            ]
            if own:
                return message, _place(*own[-1])
        return tracebacks[0][1] if tracebacks else "", None

    def note_failure(self, result: TrialResult, exit_code: int, *, has_trained: bool) -> None:
        result.outcome = Outcome.ERROR
        result.detail = f"The script exited with code {exit_code}:\n{self.last_lines}".strip()
        result.killed, result.crashed = exit_code - 128 in OUTSIDE_SIGNALS, has_trained
        message, result.where = self.exception
        result.message = message or f"The script exited with code {exit_code}."


def _text(output: bytes) -> str:
    return _RANK.sub("", output.decode(errors="replace"))


def _place(path: str, line: str) -> str:
    return f"{PurePath(path).name}:{line}"
