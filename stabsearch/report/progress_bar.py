"""Show a sweep's progress: a bar on a terminal or in a notebook, plain lines when piped."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from html import escape

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from stabsearch.core.progress import OnProgress, Progress
from stabsearch.core.words import counted
from stabsearch.report.wording import duration

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_FRAMES = 0.25


def status_of(progress: Progress) -> str:
    status = f"{counted(progress.trials, 'trial')}, {progress.failures} failed"
    if progress.failures:
        status += f" ({progress.pruned} pruned)"
    if progress.seconds_left is None:
        return status
    return f"{status}, about {duration(progress.seconds_left)} left"


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    if console.is_jupyter:
        with closing(_NotebookBar()) as cell:
            yield cell
        return
    if not console.is_terminal:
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
            status=status_of(progress),
        )


class _Throttled(ABC):
    """Shows each new stage at once, and the same one again only after a while."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stage = ""
        self._shown = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.stage != self._stage or time.monotonic() - self._shown > self._seconds:
            self._stage = progress.stage
            self._shown = time.monotonic()
            self.show(progress, f"{progress.stage}: {status_of(progress)}")

    @abstractmethod
    def show(self, progress: Progress, line: str) -> None: ...


class _PlainLines(_Throttled):
    def __init__(self, console: Console) -> None:
        super().__init__(SECONDS_BETWEEN_LINES)
        self._console = console

    def show(self, progress: Progress, line: str) -> None:
        self._console.out(line, highlight=False)


class _NotebookBar(_Throttled):
    """Rich's own needs ipywidgets, and a front end that has them."""

    def __init__(self) -> None:
        from IPython.display import display

        super().__init__(SECONDS_BETWEEN_FRAMES)
        self._output = display({"text/plain": "Starting"}, raw=True, display_id=True)

    def show(self, progress: Progress, line: str) -> None:
        bar = f'<progress value="{progress.steps}" max="{progress.total_steps + 1}"></progress>'
        self._output.update({"text/html": f"{bar} {escape(line)}", "text/plain": line}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)
