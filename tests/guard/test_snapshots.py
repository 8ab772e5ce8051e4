"""Where snapshots are kept, and what is left of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from guard.rewinding_job import Job

import stabsearch as ss


def files(folder):
    return {path.name for path in folder.iterdir()}


def test_a_job_goes_on_while_snapshots_cannot_be_written(tmp_path):
    folder = tmp_path / "snapshots"
    job = Job(snapshot_dir=folder).train(30)
    shutil.rmtree(folder)
    folder.touch()
    (warning,) = job.train(110).guard.warnings
    assert "a snapshot could not be written" in warning and str(folder) in warning
    folder.unlink()
    assert job.train(140, nan=[140]).guard.rewinds[0].to_step == 125


def test_a_disk_that_is_full_from_the_start(tmp_path, monkeypatch):
    def fill(contents, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill)
    job = Job(snapshot_dir=tmp_path).train(30)
    assert "No space left" in job.guard.warnings[0] and not files(tmp_path)
    with pytest.raises(ss.TrainingBroke, match="no snapshot is older"):
        job.train(31, nan=[31])


def test_a_damaged_file_is_passed_over(tmp_path):
    job = Job(snapshot_dir=tmp_path).train(69)
    os.truncate(next(tmp_path.glob("*step50.pt")), 100)
    assert job.train(70, nan=[70]).guard.rewinds[0].to_step == 25


def test_snapshots_that_outgrow_their_allowance_do_not_end_the_job():
    job = Job(snapshot_gb=1e-5).train(30)
    job.model.register_buffer("bank", torch.zeros(10**4))
    assert "Raise snapshot_gb" in job.train(60).guard.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_fresh_starts_leave_no_stale_files(tmp_path, checkpoints):
    others = {"notes.txt", "snapshot-best.pt", "snapshot-0123abcd-rank0of1-step5.pt"}
    for name in others:
        (tmp_path / name).touch()
    for _ in range(3):
        job = Job(snapshot_dir=tmp_path).train(30)
        if checkpoints:
            job.guard.state_dict()
    del job
    last = Job(snapshot_dir=tmp_path).train(30).guard.state_dict()["rewinding"]["name"]
    assert {name for name in files(tmp_path) if last not in name} == others


@pytest.mark.slow
def test_a_job_that_saved_no_checkpoint_leaves_nothing_when_it_exits(tmp_path):
    code = (
        "import os, sys; from guard.rewinding_job import Job\n"
        "job = Job(snapshot_dir=sys.argv[1]).train(30); print(len(os.listdir(sys.argv[1])))"
    )
    tests = Path(__file__).parents[1]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)])}
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], env=env) == b"2\n"
    assert not files(tmp_path)


def test_a_running_jobs_files_are_left(tmp_path):
    running = Job(snapshot_dir=tmp_path).train(69)
    Job(snapshot_dir=tmp_path).train(5).guard.state_dict()
    assert running.train(70, nan=[70]).guard.rewinds[0].to_step == 50


@pytest.mark.slow
def test_the_files_that_a_checkpoint_names_outlast_other_jobs(tmp_path, monkeypatch):
    resumed = Job(snapshot_dir=tmp_path).train(69).restarted(snapshot_dir=tmp_path)
    Job(snapshot_dir=tmp_path).train(5)
    monkeypatch.setattr(sys, "argv", ["another.py"])
    Job(snapshot_dir=tmp_path).train(5).guard.state_dict()
    assert resumed.train(70, nan=[70]).guard.rewinds[0].to_step == 50


def test_two_jobs_from_one_checkpoint_keep_apart(tmp_path):
    first = Job(snapshot_dir=tmp_path).train(30)
    second = first.restarted(snapshot_dir=tmp_path)
    second.optimizer.param_groups[0]["lr"] = 0.001
    held = first.train(50).state()
    second.train(69)
    assert first.train(70, nan=[70]).state() == held


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": "12000"}),
        ("0::/job/task", {"job/memory.max": "12000", "job/task/memory.max": "max"}),
        ("4:memory:/docker/1f\n1:cpu:/", {"memory/memory.limit_in_bytes": "12000"}),
    ],
    ids=["container", "slurm", "version 1"],
)
def test_the_default_allowance_is_a_quarter_of_a_cgroups_limit(tmp_path, monkeypatch, own, limits):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("stabsearch.guard.memory._OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("stabsearch.guard.memory._GROUPS", tmp_path)
    with pytest.raises(ss.StabsearchError, match="may use 3e-06 GB"):
        Job().train(1)
