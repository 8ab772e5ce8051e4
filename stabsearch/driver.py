"""The wiring from a target to a folder of reports, shared by the Python API and the commands."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from stabsearch.config.plan import make_plan
from stabsearch.config.target import Target, resolve
from stabsearch.core.summary import Summary
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.choose import open_executor
from stabsearch.report.files import render_files
from stabsearch.report.progress import progress_display
from stabsearch.store.definition import reconciled
from stabsearch.store.folder import PROGRESS, WORKER_LOG, claimed, progress_file, write_atomically
from stabsearch.store.journal import Journal
from stabsearch.sweep.conduct import conduct
from stabsearch.sweep.runner import Runner
from stabsearch.sweep.summarise import summarise

Folder = str | os.PathLike[str]


def read_summary(folder: Path) -> Summary:
    return summarise(Journal(folder, writable=False))


def write_reports(summary: Summary, folder: Path) -> None:
    files = render_files(summary)
    # Removals come first: they work on a full disk, and an old recommendation must not linger.
    for name, text in sorted(files.items(), key=lambda file: file[1] is not None):
        if text is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_atomically(folder / name, text)


def execute(
    target: Target, out: Folder | None, config: Mapping[str, Any], *, check: bool
) -> tuple[Summary, Path]:
    request = resolve(target, config)
    plan = make_plan(request.config, request.label, check=check)
    folder = Path(out).expanduser() if out else _new_folder(request.name + "-check" * check)
    setup = WorkerSetup(
        factory=request.factory,
        device=request.config.device,
        base_dir=request.base_dir,
        log_path=folder.absolute() / WORKER_LOG,
        stall_seconds=request.config.stall_timeout,
    )
    # The driver's small matrices gain nothing from threads, and the cores are the workers'.
    with claimed(folder), threadpool_limits(1):
        journal = Journal(folder, writable=True)
        plan, notes = reconciled(journal, folder, target, request, plan)
        try:
            with (
                closing(open_executor(request.config, setup)) as executor,
                progress_display() as display,
            ):
                runner = Runner(plan, executor, journal, [display, progress_file(folder)])
                conduct(runner, [*request.notes, *notes])
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"To carry on, run it again with --out {folder}") from None
        finally:
            (folder / PROGRESS).unlink(missing_ok=True)
            # A sweep that was cut off leaves a report too, and never an outdated recommendation.
            if journal.get("plan"):
                summary = summarise(journal)
                write_reports(summary, folder)
    return summary, folder


def _new_folder(name: str) -> Path:
    folder, count = Path("runs", name), 1
    while folder.exists():
        count += 1
        folder = Path("runs", f"{name}-{count}")
    return folder
