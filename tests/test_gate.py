"""The gate's own instruments. Each runs in a process, since its modules have common names."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

GATE = Path(__file__).parents[1] / "experiments" / "gate"


def python(*words):
    return subprocess.check_output([sys.executable, *map(str, words)], cwd=GATE, text=True)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Three rates that train and one that breaks, with a reading every ten steps."""
    folder = tmp_path_factory.mktemp("tables")
    (folder / "curves/stepback").mkdir(parents=True)
    losses = np.array([[2.0, 1.6], [1.0, 0.4], [1.5, 1.6], [3.0, np.nan]])
    note = {"optimizer": "adam", "schedule": "constant", "warmup": 0, "norm": "batch"}
    np.savez(
        folder / "curves/stepback/cifar10_small-adam.npz",
        rates=[1e-4, 1e-3, 1e-2, 1e-1],
        steps=[10, 20],
        train_loss=losses,
        val_loss=losses,
        job_steps=20,
        note=json.dumps(note | {"weight_decay": 0}),
    )
    code = (
        "import sys, pathlib, recorded, recordings\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "(job,) = recordings.load(folder)\n"
        "recorded.unpack(job, folder)\n"
        "print(job.limit, job.progress_lost(1e-3), job.progress_lost(0.05))"
    )
    return folder, [float(word) for word in python("-c", code, folder).split()]


def replayed(folder, lr):
    lines = python("replay.py", folder, "--lr", lr, "--steps", 20).splitlines()
    return [float(line.split()[3]) for line in lines if " loss " in line]


def test_a_recording_has_a_limit_and_loses_all_progress_beyond_it(unpacked):
    assert unpacked[1] == pytest.approx([10**-1.5, 0, 1])


def test_a_replay_keeps_the_recorded_readings_and_interpolates_between_rates(unpacked):
    assert replayed(unpacked[0], 1e-3)[9::10] == pytest.approx([1.0, 0.4])
    assert replayed(unpacked[0], 10**-3.5)[19] == pytest.approx(0.8)


def test_a_replay_breaks_at_the_reading_that_showed_it(unpacked):
    assert np.isfinite(replayed(unpacked[0], 0.05)).tolist() == [True] * 19 + [False]
    assert replayed(unpacked[0], 0.02)[19] == pytest.approx(1.6)


@pytest.mark.slow
def test_runs_side_by_side_end_where_plain_runs_do():
    code = (
        "from jobs import JOBS; from plain_job import Run; from side_by_side import side_by_side\n"
        "job = JOBS['lora_300']\n"
        "print(side_by_side(job, [(1e-3, 1), (1e-2, 2)], [20], 64)[1][1].item())\n"
        "print(Run(job, 1e-2, 2, job.job_steps, job.warmup_steps).train_to(20).held_out_loss(64))"
    )
    stacked, plain = map(float, python("-c", code).split())
    assert stacked == pytest.approx(plain, rel=1e-4)
