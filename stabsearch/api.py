"""`ss.search`, `ss.check` and `ss.load`."""

from pathlib import Path
from typing import Any

from stabsearch.config.target import Target
from stabsearch.driver import Folder, execute, read_summary
from stabsearch.result import Result


def search(target: Target, *, out: Folder | None = None, **config: Any) -> Result:
    """Map the stable region, and recommend a setting that is confirmed on fresh seeds.

    `target` is a config file, `"file.py:function"` or the factory itself, and the keywords are
    the config's keys. Given the same `out` again, it resumes; with none, it makes a new folder
    under `runs/`.
    """
    return Result(*execute(target, out, config, check=False))


def check(target: Target, *, out: Folder | None = None, **config: Any) -> Result:
    """Judge `baseline` as go, marginal or no-go, and find its smallest fixes. See `search`."""
    return Result(*execute(target, out, config, check=True))


def load(folder: Folder) -> Result:
    """Read a sweep's folder, finished or not, without training or writing anything."""
    return Result(read_summary(Path(folder)), Path(folder))
