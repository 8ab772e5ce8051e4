"""Show a sweep's progress on standard error: a bar on a terminal, plain lines when piped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from stabsearch.core.progress import OnProgress, Progress

SECONDS_BETWEEN_LINES = 10


def _status(progress: Progress) -> str:
    status = f"{progress.trials} trials, {progress.failures} pruned"
    if progress.seconds_left is None:
        return status
    return f"{status}, about {timedelta(seconds=round(progress.seconds_left))} left"


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _PlainLines(console)
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
    )
    with Bar(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None, status="")
        yield lambda progress: bar.update(
            task,
            description=progress.stage,
            completed=progress.steps,
            total=progress.total_steps + 1,
            status=_status(progress),
        )


class _PlainLines:
    def __init__(self, console: Console) -> None:
        self._console, self._stage, self._printed = console, "", 0.0

    def __call__(self, progress: Progress) -> None:
        if (
            progress.stage != self._stage
            or time.monotonic() - self._printed > SECONDS_BETWEEN_LINES
        ):
            self._stage, self._printed = progress.stage, time.monotonic()
            self._console.out(f"{progress.stage}: {_status(progress)}", highlight=False)
