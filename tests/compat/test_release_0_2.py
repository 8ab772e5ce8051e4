"""What users stored with release 0.2, and wrote against it. Its folder is never edited."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import inline
import pytest
import torch
from click.testing import CliRunner
from compat.stored import as_run, digest, holds, opened, rows, working_copy
from service.conftest import Server

import stabsearch as ss
from stabsearch.cli.main import commands
from stabsearch.core.settings import format_rate

RELEASE = Path(__file__).with_name("release_0_2")
DIGEST = "a178d4ed4fcc778d676949147ad420bad53cfdad242cbfdaca10d59ded8c5802"
# Each folder's config, and the lengths that it was swept with.
SWEEPS = {
    "sweep": ("config.yaml", {"share": 0.12}),
    "scaled": ("scale.yaml", {"share": 0.15, "job_steps": 3000}),
    "script": ("script.yaml", {"share": 0.1}),
}
each_sweep = pytest.mark.parametrize("name", SWEEPS)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    return working_copy(RELEASE, tmp_path, monkeypatch)


def test_the_release_is_as_it_was_stored():
    assert digest(RELEASE) == DIGEST


@each_sweep
def test_a_sweep_opens_whole_with_its_forecast(copy, name):
    old, new = opened(copy / name)
    assert holds(new["forecast"], old["forecast"]) and old["forecast"]["lr_best"]
    assert f"Stay under     lr {format_rate(old['horizon']['lr_safe_job'])}" in repr(
        ss.load(copy / name)
    )


@each_sweep
def test_its_reports_are_rendered_again(copy, name):
    made = sorted(path.name for path in (copy / name).glob("re*"))
    for file in [*made, "trials.csv"]:
        (copy / name / file).unlink()
    assert CliRunner().invoke(commands, ["report", name]).exit_code == 0
    assert as_run(copy / name) == as_run(RELEASE / name)
    assert rows(RELEASE / name)[0].keys() <= rows(copy / name)[0].keys()
    for file in made:
        stored, again = ((folder / name / file).read_text() for folder in (RELEASE, copy))
        assert again == stored if file.startswith("recommended") else again


@pytest.mark.slow
@each_sweep
def test_its_config_carries_it_on_with_a_larger_share(copy, name):
    config, lengths = SWEEPS[name]
    result = inline.search(config, name, **lengths | {"share": 1.5 * lengths["share"]})
    before, now = as_run(RELEASE / name), as_run(copy / name)
    assert now[: len(before)] == before and len(now) > len(before)
    assert (copy / name / "recommended.yaml").exists()
    if result.needed_share:
        result = inline.search(config, name, **lengths | {"share": result.needed_share})
    assert result.status == "recommended"


@pytest.mark.slow
def test_the_users_program_runs(copy):
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "limit: 2\n"), done.stderr


def test_a_table_of_runs_is_forecast(copy):
    words = ["forecast", "runs.csv", "--at", "size=2048", "--column", "size=d_model", "--json"]
    forecast = json.loads(CliRunner().invoke(commands, words).stdout)
    assert forecast["lr_best_low"] < 0.5 / 2048 < forecast["lr_best_high"]


@pytest.mark.slow
def test_a_guard_keeps_its_rewinds_and_goes_back_to_a_stored_snapshot(copy):
    train = runpy.run_path("job.py")["train"]
    guard, _ = train(range(300, 310), [300], torch.load("checkpoint.pt", weights_only=True))
    *earlier, last = guard.rewinds
    assert [each.lr_factor for each in earlier] == [1, 0.5, 0.25]
    assert last.step == 301 and last.to_step in (236, 261, 286)


def test_a_searcher_is_restored_with_its_trials(copy):
    (searcher := ss.StabilitySearcher()).restore("searcher.json")
    stored = json.loads((copy / "searcher.json").read_text())["runs"].values()
    assert [t.params["lr"] for t in searcher.study.trials] == [r["params"]["lr"] for r in stored]
    assert 1e-4 < searcher.suggest("next")["lr"] < 10


@pytest.mark.slow
def test_the_services_data_keeps_an_earlier_answer(copy):
    server = Server(copy)
    try:
        server.start()
        (sweep,) = server.http.get("/api/sweeps").json()["sweeps"]
        assert holds(sweep, json.loads((copy / "sweep-as-served.json").read_text()))
        stored = RELEASE / "data/earlier" / sweep["id"] / "report.json"
        assert server.get(f"{sweep['id']}/files/report.json?earlier=true") == json.loads(
            stored.read_text()
        )
        server.post(f"{sweep['id']}/extend", {"set": {"budget.trials": 10}}).raise_for_status()
        assert server.reaches(sweep["id"], "done", "failed")["exit_code"] == 0
    finally:
        server.close()
