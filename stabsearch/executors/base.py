"""What the sweep asks of anything that runs trials."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stabsearch.core.command import Command
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.processes.isolation import Protection


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    # `file.py:function`, `module:function`, a script, or a pickled function that is never stored.
    factory: str | bytes | Command
    device: str
    # Where the config lies: modules are looked for there.
    base_dir: Path
    # Whatever the user's code prints goes here, so that standard output stays ours.
    log_path: Path
    ranks: int | None = None
    stall_seconds: float | None = None
    protection: Protection = field(default_factory=Protection)
    # What must not be stored or shown, and each masked param's value by its name and masked text.
    secrets: tuple[str, ...] = ()
    secret_params: dict[tuple[str, str], str] = field(default_factory=dict)
    # Where a worker runs, and looks for modules: by default, where this process does.
    directory: Path = field(default_factory=Path.cwd)
    search_path: list[str] = field(
        default_factory=lambda: [str(Path(p).absolute()) for p in sys.path]
    )

    @property
    def has_process_group(self) -> bool:
        """A script starts its own ranks, and is only given their GPUs."""
        return self.ranks is not None and not isinstance(self.factory, Command)

    @property
    def processes(self) -> int:
        return self.ranks if self.ranks and self.has_process_group else 1


@dataclass(frozen=True)
class Finished:
    ticket: int
    result: TrialResult


class Executor(Protocol):
    @property
    def slots(self) -> int:
        """How many trials run at once."""

    @property
    def steps_in_flight(self) -> int:
        """Steps that the running trials have taken so far."""

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        """Start a trial in a free slot."""

    def collect(self, timeout: float) -> list[Finished]:
        """The trials that end within `timeout` seconds. A crash or a hang is a result too."""

    def close(self) -> None:
        """End every worker, and whatever it started."""
