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

    `target` is a config file, `"file.py:function"` or the factory itself, and the keywords are
    the config's keys. Given the same `out` again, it resumes; with none, it makes a new folder
    under `runs/`.
    """
    return Result(*driver.execute(target, out, config, check=False), target)


def check(target: Target = None, *, out: Folder | None = None, **config: Any) -> Result:
    """Judge `baseline` as go, marginal or no-go, and find its smallest fixes. See `search`."""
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
    """Read a sweep's folder, finished or not, without training or writing anything."""
    return Result(driver.read_summary(Path(folder)), Path(folder))


def from_study(
    study: "optuna.Study", *, lr: str | None = None, out: Folder | None = None
) -> Result:
    """The map of any Optuna study, whatever sampled it. The study is only read.

    `lr` names the learning rate, if it is not "lr". With `out`, the report is written there.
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

    Each is a sweep's folder or a result. With `out`, the plot is written to that HTML file.
    """
    from stabsearch.mapping import shifts

    before, after = (each if isinstance(each, Result) else load(each) for each in (old, new))
    names = str(before.folder or before.workload), str(after.folder or after.workload)
    found = shifts.compare(before._summary, after._summary, names)
    if out:
        driver.write_plot(render_comparison_page(found), Path(out).expanduser())
    return ComparisonResult(found)


def diagnose(folder: Folder, *, trial: int | None = None, target: Target = None) -> list[Record]:
    """Replay a failed trial and explain it. A factory from a notebook must be passed again."""
    found = driver.diagnose(Path(folder), trial, target)
    return [Record(each.model_dump(mode="json")) for each in found]
