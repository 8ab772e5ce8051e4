"""Read the losses of a script that is watched from outside."""

import itertools
import time
from pathlib import Path

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialSpec
from stabsearch.logs.event_files import EventFiles
from stabsearch.logs.events import Event
from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream
from stabsearch.runners.script.environment import TRIAL_FILE

# A script has resumed when its first loss comes later than this many of its logging intervals.
RESUMED_GAPS = 3


class LossReader:
    """The losses of one source, up to the trial's length."""

    def __init__(self, length: int, stream: LogStream) -> None:
        self.stream = stream
        self.judge = LogJudge(is_trial=True)
        # By the step that the script logged.
        self.events: dict[int, Event] = {}
        self.times: dict[int, float] = {}
        self._length = length
        # The last held-out loss, with the step that had been reached by then.
        self.held_out: tuple[int, float] | None = None
        self._went_on = False

    @property
    def step(self) -> int:
        return self.own_step(max(self.events)) if self.events else 0

    @property
    def done(self) -> bool:
        return self.judge.alarm is not None or (self.step >= self._length and len(self.events) > 1)

    @property
    def may_yet_evaluate(self) -> bool:
        """Whether a job that has taken its last step may still print its held-out loss."""
        evaluated = self.held_out is not None and self.held_out[0] >= self._length
        return not (self.judge.alarm or self._went_on or evaluated)

    def own_step(self, logged: int) -> int:
        """The trial's step. A script may count from 0, or from the checkpoint that it resumes."""
        first, *second = [*itertools.islice(self.events, 2)] or [1]
        if first == 0:
            return logged + 1
        gap = max(1, second[0] - first) if second else 1
        resumed = first > (RESUMED_GAPS * gap if second else self._length)
        return logged - (first - gap) if resumed else logged

    def see(self, events: list[Event]) -> None:
        for event in events:
            if not self.done:
                self.judge.see(event)
                if event.loss is not None and self.judge.step is not None:
                    if self.judge.losses == 1:  # what came before was a line of settings
                        self.events = {}
                        self.times = {}
                    self.events[self.judge.step] = event
                    self.times.setdefault(self.judge.step, time.monotonic())
            elif event.validation_loss is None and event.loss is not None:
                # A script that counts from 0 may take one step more.
                self._went_on |= event.step is None or event.step > max(self.events, default=0) + 1
            if event.validation_loss is not None and not self._went_on:
                self.held_out = self.step, event.validation_loss


class LossSources:
    """Where a script may give its losses: in a Guard's file, its output, or TensorBoard's files."""

    def __init__(self, command: Command, spec: TrialSpec, scratch: Path) -> None:
        batch_size = spec.settings.cell.batch_size if "batch_size" in command.placeholders else None
        self._reported = LossReader(spec.steps, LogStream())
        self._printed = LossReader(spec.steps, LogStream(command.loss_pattern, batch_size))
        self._logged = LossReader(spec.steps, LogStream())
        self._trial_file = scratch / TRIAL_FILE
        self._position = 0
        self._event_files = EventFiles(scratch / "trial")
        # The first of the three that has any. A Guard's raw values are better than printed ones.
        self.best = self._printed
        # Why TensorBoard's files could not be read.
        self.unreadable: StabsearchError | None = None

    @property
    def evaluating(self) -> LossReader:
        """The one that has the held-out loss, which a Guard does not see."""
        return self._logged if self.best is self._logged else self._printed

    def feed(self, chunk: bytes) -> None:
        self._printed.see(self._printed.stream.feed(chunk))

    def read_files(self, *, has_ended: bool) -> None:
        """Read what is new in the files, and choose the best source again."""
        with self._trial_file.open("rb") as file:
            file.seek(self._position)
            self._reported.see(self._reported.stream.feed(file.read()))
            self._position = file.tell()
        if not (self._reported.events or self._printed.events):
            try:
                records = list(self._event_files.read(ended=has_ended))
                self._logged.see(self._logged.stream.place(records))
            except StabsearchError as error:
                self.unreadable = error
        readers = (self._reported, self._printed, self._logged)
        self.best = next((each for each in readers if each.events), self._printed)

    def close(self) -> None:
        for reader in (self._printed, self._reported):
            reader.see(reader.stream.close())
