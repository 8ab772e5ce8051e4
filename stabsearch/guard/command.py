"""Run a user's command whole, with the rewinding guard attached. This process needs no torch."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stabsearch.core.attachment import JOB_BROKE, JOB_GUARDED, JOB_HAS_REWARD, JOB_ORDER, Steering
from stabsearch.hook import attach
from stabsearch.logs.health import LogJudge
from stabsearch.logs.runs import Runs
from stabsearch.logs.stream import LogStream
from stabsearch.logs.watch import BROKEN, say, watch_job
from stabsearch.processes.isolation import hook_environment
from stabsearch.runners.script.environment import search_path
from stabsearch.runners.script.output import Output


def run_guarded(
    command: Sequence[str],
    steering: Steering,
    *,
    stream: LogStream,
    judge: LogJudge,
    grace: float,
    guard_options: Mapping[str, Any],
    tensorboard: Path | None = None,
    folder: Path | None = None,
) -> int:
    """Run the job, and return its exit code, or 86 if it broke for good.

    A job that cannot be attached to is only watched.
    """
    with tempfile.TemporaryDirectory(prefix="stabsearch-") as scratch:
        order = {"steering": asdict(steering), "guard": dict(guard_options)}
        Path(scratch, JOB_ORDER).write_text(json.dumps(order))
        guarded = Path(scratch, JOB_GUARDED)
        broke = Path(scratch, JOB_BROKE)
        unable = Path(scratch, attach.UNABLE)
        environment = hook_environment() | {
            attach.ENTRY_VARIABLE: "stabsearch.guard.attached",
            attach.FOLDER_VARIABLE: scratch,
            "PATH": search_path(),
        }
        if steering != Steering():
            Path(scratch, attach.REQUIRED).touch()
        code = watch_job(
            command,
            stream,
            Runs(judge),
            grace,
            tensorboard,
            folder=folder,
            environment=environment,
            is_guarded=guarded.exists,
            on_output=_marking_a_reward(Path(scratch, JOB_HAS_REWARD)),
        )
        if broke.exists():
            say(broke.read_text())
            return BROKEN
        if not guarded.exists() and code in (0, BROKEN):
            reason = unable.read_text() if unable.exists() else "it could not be attached to"
            say(f"the job ran without rewinding: {reason}.")
        return code


def _marking_a_reward(marker: Path) -> Callable[[bytes], None]:
    """Make a reader of the job's output, which tells the guard inside once it has a reward."""
    said = Output()

    def read(chunk: bytes) -> None:
        if not said.has_rewards:
            said.feed(chunk)
            if said.has_rewards:
                marker.touch()

    return read
