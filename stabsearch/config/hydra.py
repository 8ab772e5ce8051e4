"""Hydra makes a folder under `outputs/` for every run, unless it is told where."""

import re
from collections.abc import Sequence
from dataclasses import replace

from stabsearch.core.command import Command

_MAIN = re.compile(r"(?m)^\s*@(hydra\.main|hydra_runner)\b")
_OVERRIDE = re.compile(r"[+~]*\w[\w./@]*=")
_RATE_OVERRIDE = re.compile(r"\s\+*\w[\w.]*=\{lr\}")
_RUN_DIR = "hydra.run.dir="


def without_hydra_folders(command: Command, sources: Sequence[str]) -> tuple[Command, list[str]]:
    """The command for trials; or a note, where the script's source does not show if it is one."""
    argv = command.argv
    overrides = [position for position, word in enumerate(argv) if _OVERRIDE.match(word)]
    if any(_RUN_DIR in word for word in argv):
        return command, []
    scripts = [position for position, word in enumerate(argv) if word.endswith(".py")]
    if scripts and any(map(_MAIN.search, sources)):
        # Hydra refuses overrides on both sides of a flag.
        at = 1 + max([*scripts[:1], *overrides])
        return replace(command, argv=(*argv[:at], f"{_RUN_DIR}'{{trial_dir}}'", *argv[at:])), []
    text = " ".join([*argv, *sources])
    may_be = "hydra" in text.lower() or (not scripts and _RATE_OVERRIDE.search(text))
    return command, [
        f"If this is a Hydra script, each trial leaves a folder under outputs/. Add {_RUN_DIR}"
        "{trial_dir} to the command to avoid that."
    ] * bool(may_be)
