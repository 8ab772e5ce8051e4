"""The functions of the Python API."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stabsearch import driver
from stabsearch.config.target import Target
from stabsearch.core.secrets import masked_fields
from stabsearch.driver import Folder
from stabsearch.report.page import render_comparison_page
from stabsearch.result import ComparisonResult, Record, Result

if TYPE_CHECKING:
    import optuna


def search(target: Target = None, *, out: Folder | None = None, **config: Any) -> Result:
    """Map the stable region, and recommend a setting that is confirmed on fresh seeds.

    Args:
        target: A config file, `"file.py:function"` or the factory itself.
        out: The sweep's folder. The same one again resumes it. By default a new one under `runs/`.
        **config: The config's keys, which override those of a file.
    """
    return Result(*driver.execute(target, out, config, check=False), target)


def check(target: Target = None, *, out: Folder | None = None, **config: Any) -> Result:
    """Judge `baseline` as go, marginal or no-go, and find its smallest fixes.

    Args:
        target: A config file, `"file.py:function"` or the factory itself.
        out: The check's folder. By default a new one under `runs/`.
        **config: The config's keys, among them `baseline`.
    """
    return Result(*driver.execute(target, out, config, check=True), target)


def rescue(
    target: Target = None, *, within: int | None = None, out: Folder | None = None, **config: Any
) -> Result:
    """Reproduce a job's break from its checkpoint, find the cause, and rank the cures that hold.

    Args:
        target: A config file, `"file.py:function"` or the factory, which loads the checkpoint.
        within: The job broke within this many steps of the checkpoint. By default, before its end.
        out: The folder for the report, which `train` takes to go on with the first cure.
        **config: The config's keys. `job_steps` is the steps that remain.
    """
    return Result(*driver.rescue(target, out, config, within), target)


def load(folder: Folder) -> Result:
    """Read a sweep's folder, finished or not, without training or writing anything.

    Args:
        folder: What was given as `out`.
    """
    return Result(driver.read_summary(Path(folder)), Path(folder))


def from_study(
    study: "optuna.Study", *, lr: str | None = None, out: Folder | None = None
) -> Result:
    """The map of any Optuna study, whatever sampled it. The study is only read.

    Args:
        study: The study.
        lr: The name of its learning rate, if that is not "lr".
        out: A folder to write the report in.
    """
    from stabsearch.integrations.optuna.summary import summarise_study

    summary = masked_fields(summarise_study(study, lr))
    folder = Path(out).expanduser() if out else None
    if folder:
        driver.write_study_reports(summary, folder)
    return Result(summary, folder)


def compare(
    old: Folder | Result, new: Folder | Result, *, out: Folder | None = None
) -> ComparisonResult:
    """Whether a limit or the best rate moved between two sweeps, beyond their noise.

    Args:
        old: The sweep from before a change, as its folder or its result.
        new: The sweep from after it.
        out: An HTML file to write the plot to.
    """
    from stabsearch.mapping import shifts

    before, after = (each if isinstance(each, Result) else load(each) for each in (old, new))
    names = str(before.folder or before.workload), str(after.folder or after.workload)
    found = shifts.compare(before._summary, after._summary, names)
    if out:
        driver.write_plot(render_comparison_page(found), Path(out).expanduser())
    return ComparisonResult(found)


def diagnose(folder: Folder, *, trial: int | None = None, target: Target = None) -> list[Record]:
    """Replay a failed trial and explain it.

    Args:
        folder: The sweep's folder.
        trial: A number in trials.csv. By default the main failure.
        target: The factory again, if it was given in memory or has moved.
    """
    found = driver.diagnose(Path(folder), trial, target)
    return [Record(each.model_dump(mode="json")) for each in found]
