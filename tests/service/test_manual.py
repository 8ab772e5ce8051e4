"""The examples of docs/service.md, on the sweep of an unchanged script."""

import json
import shlex
import shutil

import pytest
from executors.support import DESCENT, shell
from manual import blocks

pytestmark = pytest.mark.slow

SERVE, LAUNCH, CURL = blocks("service.md", "sh")
CONFIG = """
command: [python, descent.py, "{lr}", "{seed}"]
trial_steps: 200
confirm: {runs: 2, steps: 200}
workers: 1
"""


def test_the_examples_run(server):
    (configs := server.folder / "configs").mkdir()
    (configs / "descent.py").write_text(DESCENT.replace("lr * 8", "lr * 80"))
    for name in ("asr.yaml", "lm.yaml"):
        (configs / name).write_text(CONFIG)
    (server.folder / "train.py").write_text("print('launched')")
    server.start(*shlex.split(SERVE)[2:])
    environment = {"STABSEARCH_TOKEN": server.token, "STABSEARCH_URL": server.url, "no_proxy": "*"}

    launched = shell(LAUNCH, server.folder, environment)
    assert launched.stdout.endswith("launched\n"), launched
    (check,) = server.http.get("/api/sweeps").json()["sweeps"]
    assert server.http.get(f"/api/sweeps/{check['id']}/recommended.yaml").is_success

    if not shutil.which("curl"):
        pytest.skip("There is no curl on PATH.")
    sent = shell(CURL.replace("http://127.0.0.1:8765", server.url), server.folder, environment)
    sweep = server.reaches(json.loads(sent.stdout)["id"], "done", "failed")
    assert sweep["answer"] == "recommended", sweep
    assert server.get(f"{sweep['id']}/report")["recommended"]["lr"] < 2 / 80
    assert server.get(f"{sweep['id']}/trials/0")["curves"]["loss"]
    assert server.get(f"{sweep['id']}/map")["panels"]
