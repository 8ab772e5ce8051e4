"""What users stored with release 0.3, and wrote against it. Its folder is never edited."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from compat.stored import as_run, digest, holds, opened, working_copy
from executors.support import shell
from service.conftest import Server

import stabsearch as ss
from stabsearch.cli.main import commands

RELEASE = Path(__file__).with_name("release_0_3")
DIGEST = "a435bd4025e16ac25bc228886ff99cc9c3764d9c3b0f17077e65fc489940a033"
each_sweep = pytest.mark.parametrize("name", ["sweep", "attached", "rescued"])


@pytest.fixture
def copy(tmp_path, monkeypatch):
    return working_copy(RELEASE, tmp_path, monkeypatch)


def test_the_release_is_as_it_was_stored():
    assert digest(RELEASE) == DIGEST


@each_sweep
def test_a_sweep_opens_whole_and_is_rendered_again(copy, name):
    old, new = opened(copy / name)
    assert holds(new["choices"], old["choices"]) and holds(new["forecast"], old["forecast"])
    (copy / name / "trials.csv").unlink()
    assert CliRunner().invoke(commands, ["report", name]).exit_code == 0
    assert as_run(copy / name) == as_run(RELEASE / name)


@pytest.mark.slow
def test_a_stored_rescue_is_taken_up_in_another_folder_and_launched(copy):
    assert "/tmp/project, which is no longer" in shell("stabsearch launch rescued", copy).stderr
    rescue = "rescue --out rescued --within 100 --set workers=1 -- python train.py --bad-step 80"
    done = shell(f"stabsearch {rescue}; stabsearch launch rescued", copy)
    assert done.returncode == 0 and "ended at 0." in done.stdout, done
    before = as_run(RELEASE / "rescued")
    assert as_run(copy / "rescued")[: len(before)] == before


@pytest.mark.slow
def test_the_users_program_runs(copy):
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "held out: 0\n"), done.stderr


def test_a_guard_keeps_its_rewinds_and_goes_back_to_a_stored_snapshot(copy):
    train = runpy.run_path("job.py")["train"]
    guard, _ = train(range(300, 310), [300], torch.load("checkpoint.pt", weights_only=True))
    assert [each.step for each in guard.rewinds] == [101, 201, 301]
    assert 200 < guard.rewinds[-1].to_step < 300


def test_a_searcher_is_restored_with_its_trials(copy):
    (searcher := ss.StabilitySearcher()).restore("searcher.json")
    stored = json.loads((copy / "searcher.json").read_text())["runs"].values()
    assert [t.params["lr"] for t in searcher.study.trials] == [r["params"]["lr"] for r in stored]


@pytest.mark.slow
def test_the_services_data_opens(copy):
    server = Server(copy)
    try:
        server.start()
        (sweep,) = server.http.get("/api/sweeps").json()["sweeps"]
        assert holds(sweep, json.loads((copy / "sweep-as-served.json").read_text()))
    finally:
        server.close()
