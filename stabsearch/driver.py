"""The wiring from a target to a folder of reports, shared by the Python API and the commands."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from stabsearch.config.plan import Plan
from stabsearch.config.target import Request, Target, resolve
from stabsearch.core.errors import StabsearchError
from stabsearch.core.price import Price
from stabsearch.core.secrets import MASK
from stabsearch.core.summary import Diagnosis, Summary
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.choose import open_executor
from stabsearch.processes.isolation import Protection
from stabsearch.report.files import render_files
from stabsearch.report.price import price_line
from stabsearch.report.progress_bar import progress_display
from stabsearch.store.definition import check_resumable, workload_changes
from stabsearch.store.folder import (
    PROGRESS,
    WORKER_LOG,
    claimed,
    is_sweep,
    progress_file,
    write_atomically,
)
from stabsearch.store.inputs import InputWatch
from stabsearch.store.journal import Journal
from stabsearch.store.records import Source
from stabsearch.store.upgrade import upgraded_journal
from stabsearch.sweep.meter import WHOLE_TIME_VARIABLE, Meter
from stabsearch.sweep.pool import Pool

Folder = str | os.PathLike[str]

# SciPy is imported while the workers import torch. So nothing above may need it.
_SLOW_MODULE = "stabsearch.sweep.lifecycle"


def read_summary(folder: Path) -> Summary:
    return _summarise(Journal(folder, writable=False))


def _summarise(journal: Journal) -> Summary:
    from stabsearch.sweep.summarise import summarise

    return summarise(journal)


def write_reports(summary: Summary, folder: Path) -> None:
    files = render_files(summary, folder)
    # Removals come first: they work on a full disk, and an old recommendation must not linger.
    for name, text in sorted(files.items(), key=lambda file: file[1] is not None):
        if text is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_atomically(folder / name, text)


def write_study_reports(summary: Summary, folder: Path) -> None:
    if is_sweep(folder):
        raise StabsearchError(
            f"{folder} holds a sweep, and was left as it is. Choose another `out`."
        )
    with claimed(folder):
        write_reports(summary, folder)


def write_plot(page: str, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise StabsearchError(f"The plot is a web page, so {path} must end in .html.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page)
    except OSError as error:
        raise StabsearchError(
            f"Cannot write {path}: {error.strerror}. Give another --out."
        ) from None


def execute(
    target: Target, out: Folder | None, config: Mapping[str, Any], *, check: bool
) -> tuple[Summary, Path]:
    request = resolve(target, config)
    return _answer(target, request, out, "-check" if check else "", check=check)


def rescue(
    target: Target, out: Folder | None, config: Mapping[str, Any], within: int | None
) -> tuple[Summary, Path]:
    if within is not None and not (isinstance(within, int) and within > 0):
        raise StabsearchError(f"within must be a whole number of steps above 0, not {within!r}.")
    request = replace(resolve(target, config), is_rescue=True, within=within)
    return _answer(target, request, out, "-rescue", check=True)


def _answer(
    target: Target, request: Request, out: Folder | None, suffix: str, *, check: bool
) -> tuple[Summary, Path]:
    plan = request.first_plan(check=check)
    folder = Path(out).expanduser() if out else _new_folder(request.name + suffix)
    with claimed(folder):
        journal = upgraded_journal(folder)
        if journal.trials and (stored := journal.plan):
            if bool(stored.within) != request.is_rescue:
                raise StabsearchError(
                    f"A rescue and a sweep cannot share {folder}, which was left as it is. Choose "
                    "another --out."
                )
            plan = request.plan(check=check, own=stored.own, declared=stored.declared)
        plan = check_resumable(journal, target, request, plan)
        journal.source = Source(
            config=request.config.model_dump(mode="json", exclude_unset=True),
            base_dir=str(request.base_dir),
            in_memory=callable(target),
            file=str(request.file) if request.file else None,
        )
        try:
            with _workers(request, plan, journal) as pool:
                from stabsearch.sweep.lifecycle import run_pipeline

                run_pipeline(plan, pool, journal, request, _say_price)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"To carry on, run it again with --out {folder}") from None
        finally:
            # A sweep that was cut off leaves a report too, and never an outdated recommendation.
            if journal.plan:
                summary = _summarise(journal)
                write_reports(summary, folder)
    return summary, folder


def price(target: Target, config: Mapping[str, Any], *, check: bool) -> Price:
    request = resolve(target, config)
    plan = request.first_plan(check=check)
    with tempfile.TemporaryDirectory(prefix="stabsearch-") as folder:
        journal = Journal(Path(folder), writable=True)
        with _workers(request, replace(plan, budget_seconds=None), journal) as pool:
            from stabsearch.sweep.lifecycle import price_sweep

            return price_sweep(plan, pool, journal, request)


def _say_price(price: Price) -> None:
    print(price_line(price), file=sys.stderr, flush=True)


def diagnose(
    folder: Path, trial: int | None, target: Target = None, command: Sequence[str] = ()
) -> list[Diagnosis]:
    read_summary(folder)  # refuses anything but a sweep, before the folder is touched
    with claimed(folder):
        journal = upgraded_journal(folder)
        request = stored_request(journal, target, command)
        assert journal.plan
        if target is None and (changes := workload_changes(journal, None, request)):
            print(f"Warning: since this sweep, {'; '.join(changes)}.", file=sys.stderr)
        plan = replace(journal.plan, budget_seconds=None)
        with _workers(request, plan, journal, watches_inputs=False) as pool:
            from stabsearch.sweep.diagnose_trial import diagnose_trial

            return diagnose_trial(pool, journal, trial)


def recheck(journal: Journal, request: Request) -> str | None:
    """How the workload's trials now differ from the stored ones. The folder is only read."""
    from stabsearch.sweep.recheck import changed_behaviour

    assert journal.plan
    plan = replace(journal.plan, budget_seconds=None)
    request = replace(request, config=request.config.model_copy(update={"workers": 1}))
    with (
        tempfile.TemporaryDirectory(prefix="stabsearch-") as folder,
        _workers(request, plan, Journal(Path(folder), writable=True)) as pool,
    ):
        pool.meter.begin("Checking that nothing has changed")
        return changed_behaviour(journal, pool.run_uncounted, for_launch=True)


def stored_request(journal: Journal, target: Target, command: Sequence[str] = ()) -> Request:
    """The sweep's workload again. `target` or `command` gives what its folder cannot hold."""
    source = journal.source
    if source.in_memory and target is None:
        raise StabsearchError(
            "This sweep's factory was passed in memory, and is not stored. Pass it again: "
            "`target=build`, or --target file.py:function."
        )
    config = {key: value for key, value in source.config.items() if MASK not in str(value)}
    lacks_secrets = len(config) < len(source.config)
    if lacks_secrets and target is None and not command:
        target = source.file
    if target is None and not Path(source.base_dir).is_dir():
        raise StabsearchError(
            f"This sweep was run in {source.base_dir}, which is no longer there. Run its command "
            f"again where the project is now, with --out {journal.folder}: its trials are kept."
        )
    if target is not None:
        config = {key: config[key] for key in config.keys() - {"workload", "command"}}
    if command:
        config["command"] = list(command)
    request = None
    if target is not None or config.keys() & {"workload", "command"}:
        request = resolve(target, config, Path(source.base_dir) if target is None else None)
    if request is None or (lacks_secrets and MASK not in request.config.model_dump_json()):
        raise StabsearchError(
            "This sweep was given a secret, which is not stored. Give its config's file as the "
            "target, or its command again after --."
        )
    return request


@contextmanager
def _workers(
    request: Request, plan: Plan, journal: Journal, *, watches_inputs: bool = True
) -> Iterator[Pool]:
    folder = journal.folder
    config = request.config
    setup = WorkerSetup(
        factory=request.factory,
        device=config.device,
        base_dir=request.base_dir,
        log_path=folder.absolute() / WORKER_LOG,
        ranks=config.ranks,
        stall_seconds=config.stall_timeout,
        protection=Protection(
            writable=tuple(request.base_dir / Path(each).expanduser() for each in config.writable),
            required=not config.allow_unprotected,
        ),
        secrets=request.secrets,
        secret_params=request.secret_params,
    )
    inputs = InputWatch(journal, request.base_dir, allows_changes=config.allow_changed)
    earlier_seconds = journal.spent.seconds if WHOLE_TIME_VARIABLE in os.environ else 0.0
    try:
        with closing(open_executor(config, setup)) as executor:
            import_module(_SLOW_MODULE)
            # The driver's small matrices gain nothing from threads, and the cores are the workers'.
            with threadpool_limits(1), progress_display() as display:
                watchers = [display, progress_file(folder)]
                meter = Meter(plan, executor, watchers, len(journal.trials), earlier_seconds)
                yield Pool(plan, executor, meter, inputs.see if watches_inputs else None)
    finally:
        (folder / PROGRESS).unlink(missing_ok=True)


def _new_folder(name: str) -> Path:
    folder = Path("runs", name)
    count = 1
    while folder.exists():
        count += 1
        folder = Path("runs", f"{name}-{count}")
    return folder
