"""Sweep a recording as a script, and score the pick by the recorded final losses.

`lost` is progress lost, in percent.
"""

import json
import sys
import tempfile
from pathlib import Path

import ladder
import numpy as np
from recordings import Recording
from scores import forecast_scores
from sweeper import Sweep

REPLAY = Path(__file__).resolve().with_name("replay.py")
SCHEDULE_KNOTS = 500
# The ladder's budget beside a sweep that gave no answer.
SHARE = 0.1


def is_scored_by_default(recording: Recording) -> bool:
    """The language model's shorter jobs have too few rates, and repeat its longest ones' starts."""
    return recording.source != "schaipp" or recording.job_steps == 50_000


def unpack(recording: Recording, folder: Path) -> None:
    """Write what replay.py reads: a file for the job, and one for each rate."""
    knots = np.linspace(1, recording.job_steps, SCHEDULE_KNOTS).round()
    knots = np.union1d(knots, [max(1, recording.warmup)])
    job = {
        "rates": recording.rates.tolist(),
        "failed": recording.failed.tolist(),
        "steps": [0, *recording.steps.tolist()],
        "val_steps": recording.val_steps.tolist(),
        "schedule_steps": knots.tolist(),
        "schedule": recording.share_of_peak(knots).tolist(),
    }
    (folder / "job.json").write_text(json.dumps(job))
    for index in range(len(recording.rates)):
        run = {
            "train_loss": [recording.initial_loss, *recording.train_loss[index].tolist()],
            "val_loss": recording.val_loss[index].tolist(),
        }
        (folder / f"{index}.json").write_text(json.dumps(run))


def config_of(recording: Recording) -> dict:
    """The sweep is told the range of recorded rates, since nothing is known outside it."""
    rates = {"low": float(recording.rates[0]), "high": float(recording.rates[-1])}
    return {"job_steps": recording.job_steps, "space": {"lr": rates}}


def pick_scores(recording: Recording, lr: float, prefix: str = "") -> dict:
    nearest = np.abs(np.log(recording.rates / lr)).argmin()
    scores = {f"{prefix}lr": lr, f"{prefix}failed": int(recording.failed[nearest])}
    if not recording.limits_only:
        scores[f"{prefix}lost"] = 100 * recording.progress_lost(lr)
        scores[f"{prefix}outside"] = int(not recording.rates[0] <= lr <= recording.rates[-1])
    return scores


def score(recording: Recording, config: dict, sweep: Sweep, out: Path) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        unpack(recording, Path(scratch))
        command = [sys.executable, str(REPLAY), scratch, "--lr", "{lr}", "--steps", "{job_steps}"]
        row = sweep(out, None, config | {"command": command})
        row["group"] = recording.source
        best = recording.best_rate if recording.best_is_bracketed else None
        row |= forecast_scores(row, best, recording.limit)
        share = SHARE
        if row.get("lr"):
            share = row["share"]
            row |= pick_scores(recording, row["lr"])
        rival = ladder.recorded(recording, Path(scratch), share * recording.job_steps)
    return row | pick_scores(recording, rival, "ladder_")
