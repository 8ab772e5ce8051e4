"""Store what today's code writes, for later releases to open: python store_release.py FOLDER

FOLDER holds a user's files, like those of `release_0_3`. They are swept in /tmp/project, since a
sweep stores its path, and all that was written is copied back.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from ray import tune

import stabsearch as ss

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
from service.conftest import Server

PROJECT = Path("/tmp/project")
SCRIPT = ["--set", "workers=1", "--", "python", "train.py"]
COMMANDS = [
    ["run", "config.yaml", "--out", "sweep"],
    ["run", "--out", "attached", *SCRIPT],
    ["rescue", "--out", "rescued", "--within", "100", *SCRIPT, "--bad-step", "80"],
]
# The files of the test's server, which it writes again.
NOT_STORED = ("__pycache__", "tiny.*", "broken.yaml", "idle.yaml", "gate", "server.txt")


def store_guard():
    _, checkpoint = runpy.run_path("job.py")["train"](range(300), [100, 200])
    torch.save(checkpoint, "checkpoint.pt")


def store_searcher():
    searcher = ss.StabilitySearcher(seed=0)
    searcher.set_search_properties("loss", "min", {"lr": tune.loguniform(1e-4, 10)})
    for name in map(str, range(6)):
        lr = searcher.suggest(name)["lr"]
        result = {"loss": 1 - lr if lr < 0.5 else float("nan"), "training_iteration": 1}
        searcher.on_trial_result(name, result)
        searcher.on_trial_complete(name, result)
    searcher.save("searcher.json")


def store_service():
    server = Server(PROJECT)
    try:
        server.start()
        sweep = server.reaches(server.submit({"budget.trials": 8}), "done", "failed")
        assert sweep["state"] == "done", sweep
        (listed,) = server.http.get("/api/sweeps").json()["sweeps"]
        Path("sweep-as-served.json").write_text(json.dumps(listed, indent=2) + "\n")
    finally:
        server.close()


def main(release):
    release = Path(release).absolute()
    shutil.copytree(release, PROJECT)
    os.chdir(PROJECT)
    for words in COMMANDS:
        subprocess.run([sys.executable, "-m", "stabsearch", *words])
    store_guard()
    store_searcher()
    store_service()
    ignored = shutil.ignore_patterns(*NOT_STORED)
    shutil.copytree(PROJECT, release, ignore=ignored, dirs_exist_ok=True)
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(*sys.argv[1:])
