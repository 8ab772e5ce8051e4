"""A trial's command line and environment, which keep it to its own files, GPUs and port."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.hook.shadow import CHECKPOINT_SUFFIXES
from stabsearch.processes.isolation import Protection, isolated_environment, take_opened_files
from stabsearch.runners.script.environment import TRIAL_FILE, own_port, trial_environment
from stabsearch.runners.script.output import Output

_SOURCED = re.compile(r"""(?m)^\s*(?:source|\.)\s+["']?([\w./-]+)""")
_OUTPUTS = (".log", ".out", ".err", *CHECKPOINT_SUFFIXES)
DENIED = (
    "A trial may not change your files. Point a write that it was denied at {trial_dir}. Or, if "
    "trials may change that folder, list it under `writable`."
)


@dataclass(frozen=True)
class Sandbox:
    command: Command
    directory: Path
    scratch: Path
    argv: list[str]
    environment: dict[str, str]

    def complete(self, result: TrialResult, said: Output) -> None:
        """Add the files that the run rested on. A write that was denied is the user's to mend."""
        opened = take_opened_files(self.scratch, writes_are_real=False)
        named = _named_files(self.command, self.directory)
        result.opened_files = dict.fromkeys(named, "read") | opened
        if result.outcome is Outcome.ERROR and said.was_denied_a_write:
            raise StabsearchError(f"{result.detail}\n{DENIED}")


@contextmanager
def sandbox_for(
    command: Command,
    directory: Path,
    spec: TrialSpec,
    protection: Protection,
    scratch: Path | None = None,
) -> Iterator[Sandbox]:
    """Set up a trial's folder, command and port. The folder, `scratch` if given, is removed."""
    with (
        tempfile.TemporaryDirectory(prefix="ss-", ignore_cleanup_errors=True) as temporary,
        own_port() as port,
    ):
        folder = scratch or Path(temporary)
        try:
            (folder / "trial").mkdir(parents=True)
            (folder / TRIAL_FILE).touch()
            argv = filled_command(
                command, values_of(spec) | {"trial_dir": folder / "trial"}, folder
            )
            environment = trial_environment(folder, port)
            environment |= isolated_environment(folder, directory, protection)
            yield Sandbox(command, directory, folder, argv, environment)
        finally:
            if scratch:
                scratch.rename(Path(temporary, "ended"))


def values_of(spec: TrialSpec) -> dict[str, Any]:
    """What each placeholder stands for."""
    settings = spec.settings.to_dict()
    own = {name: getattr(spec, name) for name in ("seed", "job_steps", "warmup_steps")}
    values: dict[str, Any] = settings | settings["params"] | own
    return values


def filled_command(command: Command, values: dict[str, Any], scratch: Path) -> list[str]:
    """Fill in the command and its templates, which keep their names and so their formats."""
    paths = {t.name: scratch / "templates" / t.name / t.filename for t in command.templates}
    for template in command.templates:
        paths[template.name].parent.mkdir(parents=True)
        paths[template.name].write_text(template.filled(values | paths), encoding="utf-8")
    return command.filled(values | paths)


def _named_files(command: Command, directory: Path) -> list[str]:
    """The files of code and settings that a program without the hook, such as a shell, may read."""
    words = [word.rpartition("=")[2] for word in command.argv]
    for script in [directory / word for word in words if word.endswith(".sh")]:
        with suppress(OSError):
            words += _SOURCED.findall(script.read_text(errors="replace"))
    return [str(directory / word) for word in words if not word.endswith(_OUTPUTS)]
