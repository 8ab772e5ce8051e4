"""No secret is in a sweep's folder, its output or the service's replies, and it still resumes."""

import json
import re
import subprocess
import sys

import inline
import pytest
from compat.stored import contents
from service.conftest import Server

import stabsearch as ss
from stabsearch.core.secrets import MASK

pytestmark = pytest.mark.slow

FLAG, IN_TEMPLATE, IN_ENVIRONMENT, PASSWORD = "opensesame", "letmein-now", "abracadabra", "hunter2x"
SECRETS = FLAG, IN_TEMPLATE, IN_ENVIRONMENT, PASSWORD
SCRIPT = """
import json, os, random, sys
settings = json.load(open(sys.argv[1]))
assert sys.argv[3].startswith("open") and settings["hub_token"].startswith("letmein")
random.seed(settings["seed"])
x = 1.0
for step in range(1, 10**9):
    error = x - random.gauss(0, 0.01)
    x -= settings["lr"] * 8 * error
    print(f"step {step} loss {4 * error * error:.6g}")
    if abs(x) > 2:
        print(open(".env").read().partition("=")[2])
        sys.exit(f"{sys.argv[3]} {settings['hub_token']} {os.environ['MY_API_KEY']} were refused")
"""
FACTORY = """
import os, torch, stabsearch as ss
def build(trial, hf_token):
    assert hf_token == "open" + "sesame"
    print("signing in with", hf_token, os.environ["MY_API_KEY"])
    model = torch.nn.Linear(4, 1)
    def loss(model, batch):
        value = (model(batch)[:, 0] - batch.sum(1)).square().mean()
        if value > 100:
            raise ConnectionError("postgresql://me:" + "hunter" + f"2x@db refused {hf_token}")
        return value
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
    return ss.Workload(model=model, data=torch.randn(256, 4), loss=loss, optimizer=optimizer)
"""


def leaks(*texts):
    return [secret for secret in SECRETS for text in texts if secret in str(text)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_API_KEY", IN_ENVIRONMENT)
    (tmp_path / ".env").write_text(f"DB_PASSWORD={PASSWORD}")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "model.py").write_text(FACTORY)
    return tmp_path


def sweep_script(project, suffix=""):
    template = f'{{"lr": {{lr}}, "seed": {{seed}}, "hub_token": "{IN_TEMPLATE}{suffix}"}}'
    (project / "settings.json").write_text(template)
    command = [sys.executable, "train.py", "{settings}", "--hf-token", FLAG + suffix]
    config = {"command": command, "templates": {"settings": "settings.json"}}
    return inline.search(None, "out", **config, budget={"trials": 10}), command


def test_a_scripts_secrets_are_not_stored_and_new_ones_carry_the_sweep_on(project):
    result, command = sweep_script(project)
    assert result.status == "recommended" and result.trials.detail.str.contains(MASK).any()
    assert leaks(contents(project / "out"), result.verbose(), result.to_dict()) == []
    assert json.loads((project / "out/recommended-settings.json").read_text())["hub_token"] == MASK
    assert sweep_script(project, "-renewed")[0].cost.trials == result.cost.trials
    diagnose = [sys.executable, "-m", "stabsearch", "diagnose", "out"]
    assert "again after --" in subprocess.run(diagnose, capture_output=True, text=True).stderr
    done = subprocess.run([*diagnose, "--", *command], capture_output=True, text=True)
    assert (done.returncode, leaks(done.stdout, done.stderr)) == (0, [])


def test_a_folder_that_stored_its_secrets_loses_them_and_keeps_its_trials(project, monkeypatch):
    with monkeypatch.context() as unmasked:
        unmasked.setattr("stabsearch.core.secrets.is_secret", lambda name, value: False)
        first, _ = sweep_script(project)
    journal = project / "out/study.log"
    newer = re.compile(r'"user_attr":\{"(inputs|answers)"')
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if not newer.search(line)))
    journal.write_text(journal.read_text().replace('{"format":2}', '{"format":1}'))
    assert FLAG in journal.read_text()
    assert FLAG not in repr(ss.load("out"))
    assert sweep_script(project)[0].cost.trials == first.cost.trials
    assert set(leaks(contents(project / "out"))) <= {PASSWORD}  # which no config names


def test_a_factorys_secrets_are_in_no_file_and_no_reply_of_the_service(project):
    config = {
        "workload": "model.py:build",
        "space": {"warmup_steps": 0, "params": {"hf_token": FLAG}},
        "budget": {"trials": 8},
        **{"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}, "workers": 1},
    }
    (project / "config.json").write_text(json.dumps(config))
    server = Server(project)
    try:
        server.start("--workload", "job=config.json")
        id = server.http.post("/api/sweeps", json={"workload": "job"}).json()["id"]
        assert server.reaches(id, "done", "failed")["exit_code"] == 0
        paths = ["workloads", *(f"sweeps/{id}/{each}" for each in ("log", "trials", "report"))]
        replies = [server.http.get(f"/api/{path}").text for path in paths]
    finally:
        server.close()
    assert f"signing in with {MASK} {MASK}" in replies[1] and f"me:{MASK}@db" in replies[2]
    assert leaks(*replies, contents(project / "data")) == []
    assert ss.train(project / "data/sweeps" / id).model.weight.min() > 0.5
