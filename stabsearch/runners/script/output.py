"""What a script said beside its losses: its warnings, its rewards, and how it ended."""

import re
from collections import defaultdict
from pathlib import PurePath
from statistics import fmean

from stabsearch.core.torch_warnings import once_each, warning_line
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.judging.rewards import is_reward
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
_NOT_FINITE = re.compile(
    r"\bloss\W+(\w+\W+)?(nan|inf|not finite)\b|\b(nan|inf|non-?finite)\W+(\w+\W+){0,2}loss",
    re.IGNORECASE,
)
# A name and its number, as in "mean reward: 0.5", "'reward': 0.5" or "| ep_rew_mean | 21 |".
_FIELD = re.compile(
    r"((?:(?i:chosen|rejected|best|max|min|std|target) )?[A-Za-z][\w/]{0,40}(?: mean| avg)?)"
    r"[\"']? *[:=| \t] *[\"']?(?:tensor\(|array\(|np\.float\d+\()?\[? ?"
    r"([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"
)
_HAS_REWARD = re.compile(rb"rew|return", re.IGNORECASE)
_LINE_END = re.compile(rb"[\r\n]")


class Output:
    def __init__(self) -> None:
        self._tail = b""
        self.warnings: list[str] = []
        self._unfinished = b""
        self._rewards: dict[str, list[float]] = {}

    def feed(self, chunk: bytes) -> None:
        unfinished = self._tail.rpartition(b"\n")[2]
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        if b"UserWarning" in (lines := unfinished + chunk):
            found = _WARNING.findall(_text(lines))
            new = [
                warning_line(text, _place(path, line))
                for path, line, text in found
                if _is_of_the_job(path)
            ]
            self.warnings = once_each([*self.warnings, *new])
        self._read_rewards(chunk)

    @property
    def has_rewards(self) -> bool:
        """Whether one name has come more than once or twice, which a setting would not."""
        return any(len(values) > 2 for values in self._rewards.values())

    def _read_rewards(self, chunk: bytes) -> None:
        *lines, unfinished = _LINE_END.split(self._unfinished + chunk)
        self._unfinished = unfinished[-TAIL_BYTES:]
        for line in filter(_HAS_REWARD.search, lines):
            fields = _FIELD.findall(_text(line[:TAIL_BYTES]))
            if found := next((field for field in fields if is_reward(field[0])), None):
                self._rewards.setdefault(found[0], []).append(float(found[1]))

    def note_rewards(self, result: TrialResult) -> None:
        """Record the rewards of the name that was printed most often, spread over the steps."""
        rewards = max(self._rewards.values(), key=len, default=[])
        positions = len(result.curves.get("loss", ()))
        by_position = defaultdict(list)
        for number, reward in enumerate(rewards if positions else ()):
            by_position[int((number + 0.5) * positions / len(rewards))].append(reward)
        for position, values in by_position.items():
            result.record("reward", position, fmean(values))

    @property
    def ended_on_nans(self) -> bool:
        """Whether most of its last lines tell of a loss that is not finite."""
        lines = self.last_lines.splitlines()
        told = [bool(_NOT_FINITE.search(line)) for line in lines]
        return any(told[-1:]) or 2 * sum(told) > len(told)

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
        result.killed = exit_code - 128 in OUTSIDE_SIGNALS
        result.crashed = has_trained
        message, result.where = self.exception
        result.message = message or f"The script exited with code {exit_code}."


def _text(output: bytes) -> str:
    return _RANK.sub("", output.decode(errors="replace"))


def _place(path: str, line: str) -> str:
    return f"{PurePath(path).name}:{line}"


def _is_of_the_job(path: str) -> bool:
    """Whether a warning is the script's own or torch's, and so may be about its training."""
    _, is_installed, inside = path.rpartition("-packages/")
    return not is_installed or inside.startswith("torch/")
