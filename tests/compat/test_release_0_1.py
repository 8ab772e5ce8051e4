"""What users stored with release 0.1, and wrote against it. Its folder is never edited."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import inline
import optuna
import pytest
from click.testing import CliRunner
from compat.stored import as_run, contents, digest, holds, opened, rows, working_copy
from optuna.storages.journal import JournalFileBackend
from service.conftest import Server

from stabsearch.cli.main import commands

RELEASE = Path(__file__).with_name("release_0_1")
DIGEST = "902af51eab19324ee5dd8df21d3cb1b94c20bc5b56ecde28f0e6f44a5a58938d"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    return working_copy(RELEASE, tmp_path, monkeypatch)


def test_the_release_is_as_it_was_stored():
    assert digest(RELEASE) == DIGEST


def test_the_sweep_opens_whole_and_is_left_unchanged(copy):
    old, _ = opened(copy / "sweep")
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(copy / "sweep/study.log")))
    study = optuna.load_study(study_name="stabsearch", storage=storage)
    assert len(study.trials) == old["cost"]["trials"]


def test_its_reports_are_rendered_again(copy):
    (copy / "sweep/trials.csv").unlink()
    assert CliRunner().invoke(commands, ["report", "sweep"]).exit_code == 0
    assert as_run(copy / "sweep") == as_run(RELEASE / "sweep")
    assert rows(RELEASE / "sweep")[0].keys() <= rows(copy / "sweep")[0].keys()


@pytest.mark.slow
def test_its_config_carries_it_on_in_another_place_and_a_failure_replays(copy):
    lengths = {"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}}
    result = inline.search("config.yaml", "sweep", budget={"trials": 20}, **lengths)
    before = as_run(RELEASE / "sweep")
    assert as_run(copy / "sweep")[: len(before)] == before
    assert (result.status, result.cost.search_trials) == ("recommended", 20)
    (found,) = inline.diagnose("sweep", trial=result.diagnoses[0].trial)
    assert found.cause in ("learning_rate", "warmup")


@pytest.mark.slow
def test_the_users_program_runs(copy):
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean 'budget'?" in done.stdout
    assert "broke: nonfinite 33 33" in done.stdout


@pytest.mark.slow
def test_the_services_data_opens(copy):
    server = Server(copy)
    try:
        server.start("--workload", "regression=config.yaml")
        waiting, finished = server.http.get("/api/sweeps").json()["sweeps"]
        assert holds(finished, json.loads((copy / "sweep-as-served.json").read_text()))
        stored = RELEASE / "data/sweeps" / finished["id"]
        assert server.get(f"{finished['id']}/report") == json.loads(
            (stored / "report.json").read_text()
        )
        assert len(server.get(f"{finished['id']}/trials/0")["curves"]["loss"]) > 0
        assert server.reaches(waiting["id"], "done", "failed")["exit_code"] == 0
    finally:
        server.close()


@pytest.mark.parametrize(
    "words",
    [["report", "sweep"], ["diagnose", "sweep"], ["run", "config.yaml", "--out", "sweep"]],
    ids=lambda words: words[0],
)
def test_a_sweep_in_a_newer_format_is_refused_and_left_as_it_is(copy, words):
    journal = copy / "sweep/study.log"
    newer = journal.read_text().replace('{"format":1}', '{"format":3}')
    journal.write_text(newer + "what a later format might add")
    before = contents(copy / "sweep")
    done = CliRunner().invoke(commands, words)
    assert done.exit_code == 2
    assert "is in format 3, and this stabsearch reads up to 2" in done.output
    assert contents(copy / "sweep") == before


def test_a_data_folder_in_a_newer_format_is_refused_and_left_as_it_is(copy):
    with closing(sqlite3.connect(copy / "data/queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    before = contents(copy / "data")
    words = ["serve", "--port", "0", "--data", "data", "--workload", "regression=config.yaml"]
    done = subprocess.run([sys.executable, "-m", "stabsearch", *words], capture_output=True)
    assert done.returncode == 2 and b"is in format 2" in done.stderr
    assert contents(copy / "data") == before
