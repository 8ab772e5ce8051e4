"""Follow an attached script from its worker: its progress, its reports and its held-out loss."""

import math
import pickle
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stabsearch.core.attachment import refusal
from stabsearch.core.trial import Outcome, TrialSpec
from stabsearch.hook.attach import UNABLE
from stabsearch.logs.events import Event
from stabsearch.logs.lines import EndlessLine
from stabsearch.logs.stream import LogStream
from stabsearch.processes.job import Job
from stabsearch.runners.attached.order import (
    EVALUATED_MARK,
    PROGRESS,
    REPORT,
    WAITING_MARK,
    Report,
)
from stabsearch.runners.script.output import Output

POLL_SECONDS = 0.02
# Once one rank has failed, the others may be stuck in a collective. They get this long to report.
RANKS_SECONDS = 1.0
# A script that has printed this many losses, with no optimizer built, is out of reach.
UNSEEN_LOSSES = 30
# An evaluation that prints nothing and runs no forward pass for this long is given up.
SILENT_SECONDS = 20.0
_MARKS = re.compile(b"(%s|%s)" % (WAITING_MARK, EVALUATED_MARK))
_UNSEEN = (
    "no step of a torch.optim.Optimizer was seen in it. It may not be PyTorch, or may run under "
    "`python -I` or in a container"
)


class Follower:
    def __init__(
        self, folder: Path, spec: TrialSpec, pattern: str | None, on_step: Callable[[int], None]
    ) -> None:
        self._folder = folder
        self._spec = spec
        self._on_step = on_step
        self._stream = LogStream(pattern)
        self.said = Output()
        self.reports: list[Report] = []
        self.refusal: str | None = None
        self.step = 0
        # The last held-out loss that it has printed since its run ended.
        self.held_out: float | None = None
        self._printed_losses = 0
        self._is_waiting = False
        self._has_evaluated = False
        self._progress: list[bytes] = []
        self._files: dict[Path, int] = {}
        self._heard_at = time.monotonic()
        self._failed_at = math.inf

    @property
    def ended_on_nans(self) -> bool:
        """Whether its last loss was not finite, by its variables or by what it printed."""
        return any(each.left_a_bad_loss for each in self.reports) or self.said.ended_on_nans

    def follow(self, job: Job) -> None:
        """Read the job until there is nothing more to learn from it."""
        while (output := job.read(POLL_SECONDS)) is not None:
            for _, chunk in output:
                self._read_output(chunk)
            self._read_folder()
            if self._is_over():
                return
        self._read_events(self._stream.close())
        self._read_folder()
        if not (self.reports or self._progress or job.exit_code):
            self.refusal = self.refusal or refusal(_UNSEEN)

    def _read_output(self, chunk: bytes) -> None:
        self._heard_at = time.monotonic()
        for part in _MARKS.split(chunk):
            if part == WAITING_MARK:
                self._is_waiting = True
            elif part == EVALUATED_MARK:
                self._has_evaluated |= self.held_out is not None
            else:
                self.said.feed(part)
                if self._needs_losses():
                    with suppress(EndlessLine):
                        self._read_events(self._stream.feed(part))

    def _needs_losses(self) -> bool:
        return not self._progress or (self._is_waiting and not self._has_evaluated)

    def _read_events(self, events: list[Event]) -> None:
        for event in events:
            self._printed_losses += event.loss is not None
            if self._is_waiting and event.validation_loss is not None:
                self.held_out = event.validation_loss

    def _read_folder(self) -> None:
        paths = sorted(self._folder.iterdir())
        progress = [path.read_bytes() for path in paths if path.name.startswith(PROGRESS)]
        if progress != self._progress:
            self._progress = progress
            self._heard_at = time.monotonic()
            steps = max(int((each.split() or [b"0"])[0]) for each in progress)
            self.step = min(steps, self._spec.steps)
            self._on_step(self.step)
        files = {path: path.stat().st_ino for path in paths if path.name.startswith(REPORT)}
        if files != self._files:
            self._files = files
            reports = (pickle.loads(path.read_bytes()) for path in files)
            self.reports = sorted(reports, key=lambda report: report.rank)
            self.refusal = next((each.refusal for each in self.reports if each.refusal), None)
        if self._folder / UNABLE in paths:
            self.refusal = refusal((self._folder / UNABLE).read_text())
        elif not (progress or self.reports) and self._printed_losses > UNSEEN_LOSSES:
            self.refusal = refusal(_UNSEEN)

    def _is_over(self) -> bool:
        reports = self.reports
        now = time.monotonic()
        if any(report.has_exited and not report.result.failed for report in reports):
            return False  # its exit code is wanted
        if self.refusal or any(report.result.survey for report in reports):
            return True
        has_all = bool(reports) and len(reports) >= reports[0].world_size
        if any(report.result.outcome is not Outcome.STABLE for report in reports):
            self._failed_at = min(self._failed_at, now)
            return has_all or now > self._failed_at + RANKS_SECONDS
        if not has_all:
            return False
        is_waiting = all(report.awaits_evaluation for report in reports)
        return self._has_evaluated or not is_waiting or now > self._heard_at + SILENT_SECONDS
