"""Begin a trial in a script's own process, and report on it through the trial's folder."""

import atexit
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import TracebackType

import torch.distributed as dist

from stabsearch.hook.attach import ImportLog
from stabsearch.instrument import patches
from stabsearch.instrument.tap import Tap
from stabsearch.runners.attached.loop_variables import LoopVariables
from stabsearch.runners.attached.order import ORDER, PROGRESS, REPORT, Order, Report
from stabsearch.runners.attached.run import Channel, Run
from stabsearch.runners.attached.survey import SurveyRun
from stabsearch.runners.attached.trial import TrialRun

HEARTBEAT_SECONDS = 0.2


def start(folder: str, imports: ImportLog) -> None:
    order: Order = pickle.loads(Path(folder, ORDER).read_bytes())
    tap = Tap(order.steering)
    is_survey = order.spec.experiment and order.spec.experiment.survey
    channel = _FolderChannel(Path(folder), tap, imports)
    run = (SurveyRun if is_survey else TrialRun)(tap, order.spec, channel)
    _report_an_early_end(run)
    # The workers of a pool would all draw the same numbers.
    is_helper = "--multiprocessing-fork" in sys.orig_argv
    patches.activate(tap, rank=int(os.environ.get("RANK") or 0), seeds=not is_helper)


def _report_an_early_end(run: Run) -> None:
    show = sys.excepthook

    def note(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        run.exited(error)

    sys.excepthook = note
    atexit.register(run.exited, None)


class _FolderChannel(Channel):
    def __init__(self, folder: Path, tap: Tap, imports: ImportLog) -> None:
        self._folder = folder
        self._tap = tap
        self._imports = imports
        self._place = (0, 1)
        self._loop = LoopVariables()

    def begin(self) -> None:
        progress = os.open(self._folder / f"{PROGRESS}{os.getpid()}", os.O_WRONLY | os.O_CREAT)
        arguments = (progress, threading.get_ident())
        threading.Thread(target=self._beat, args=arguments, daemon=True).start()

    def _beat(self, progress: int, thread: int) -> None:
        """Keep writing the progress. Forward passes count too, since an evaluation is no hang."""
        moves = 0
        place = None
        while frame := sys._current_frames().get(thread):
            is_in_pass = any(
                f.f_code.co_name == "_call_impl" for f, _ in traceback.walk_stack(frame)
            )
            earlier = place
            place = (id(frame), frame.f_lasti)
            if is_in_pass and place != earlier:
                moves += 1
            del frame
            self._note_rank()
            os.pwrite(progress, b"%d %d " % (self._tap.steps, moves), 0)
            time.sleep(HEARTBEAT_SECONDS)

    def _note_rank(self) -> None:
        """Note the rank and the world's size, while the script's process group is there."""
        if dist.is_available() and dist.is_initialized():
            with suppress(ValueError):  # the group has just been destroyed
                self._place = dist.get_rank(), dist.get_world_size()

    def on_step(self, step: int) -> None:
        self._loop.see_step(step)

    def seconds_without_imports(self) -> float:
        return time.monotonic() - self._imports.began - self._imports.seconds

    def deliver(self, report: Report) -> None:
        self._note_rank()
        report.left_a_bad_loss = report.has_exited and self._loop.hold_a_bad_loss()
        report.rank, report.world_size = self._place
        report.python = sys.executable
        report.imports = self._imports.imports
        unfinished = self._folder / f"unfinished-{os.getpid()}"
        unfinished.write_bytes(pickle.dumps(report))
        unfinished.rename(self._folder / f"{REPORT}{os.getpid()}")

    def mark(self, mark: bytes) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            os.write(1, mark)

    def stop(self) -> None:
        """Wait for the worker to end the process. An exception would run the script's saving."""
        threading.Event().wait()
