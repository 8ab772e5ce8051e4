import os
import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest

from experiments.faults.kills import wait_for

TOKEN = "a-token-for-tests"
WORKLOAD = """
import itertools, time
from pathlib import Path
import torch
import stabsearch as ss

GATE, CALLS = Path(__file__).with_name("gate"), itertools.count(1)

def build(trial, *, width=4, note="plain"):
    # A test holds the sweep at a known point by writing there how many trials may start.
    call = next(CALLS)
    while call > int(GATE.read_text() or 0):
        time.sleep(0.02)
    inputs = torch.randn(64, width)
    model = torch.nn.Linear(width, 1)
    return ss.Workload(
        model=model,
        batches=[(inputs, inputs.sum(1, keepdim=True))],
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )

def broken(trial):
    print("<script>window.hacked = 1</script>")
    raise ValueError("<img src=x onerror='window.hacked = 1'> is missing")
"""
CONFIG = """
workload: tiny.py:build
space: {warmup_steps: [0, 4], params: {width: 4, note: "<i>plain</i>"}}
trial_steps: 20
job_steps: 40
budget: {trials: 16}
confirm: {runs: 3}
workers: 1
stall_timeout: 10m
"""
IDLE = "{command: [sh, -c, sleep 900, '{lr}'], workers: 1}"


until = partial(wait_for, seconds=240)


class Server:
    """A real `stabsearch serve` on loopback, with a tiny workload."""

    until = staticmethod(until)

    def __init__(self, folder):
        self.folder, self.port, self.token, self._started = folder, 0, TOKEN, []
        (folder / "tiny.py").write_text(WORKLOAD)
        (folder / "tiny.yaml").write_text(CONFIG)
        (folder / "broken.yaml").write_text("workload: tiny.py:broken\nworkers: 1\n")
        (folder / "idle.yaml").write_text(IDLE)
        self.allow()

    def allow(self, trials=10**9):
        (self.folder / "gate").write_text(str(trials))

    def popen(self, *arguments, env=None, **options):
        environment = {**os.environ, "STABSEARCH_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": ""}
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        environment |= {"STABSEARCH_URL": f"http://127.0.0.1:{self.port}", **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [sys.executable, "-m", "stabsearch", *arguments]
        process = subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **options)
        self._started.append(process)
        return process

    def start(self, *arguments, **options):
        output = self.folder / "server.txt"
        with output.open("w") as file:
            self.process = self.popen(
                *("serve", "--port", str(self.port), "--data", "data", *arguments),
                *("--workload", "tiny=tiny.yaml", "--workload", "broken=broken.yaml"),
                **options,
                stdout=file,
                stderr=file,
            )
        until(lambda: "Serving on" in output.read_text() or self.process.poll() is not None)
        self.printed = output.read_text()
        assert self.process.poll() is None, self.printed
        self.url, self.port = re.search(r"(http://127.0.0.1:(\d+))", self.printed).groups()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        assert self.http.get("/health").json() == {"status": "ok"}
        return self

    def submit(self, overrides=None, workload="tiny", **fields):
        body = {"workload": workload, "set": overrides or {}, **fields}
        return self.http.post("/api/sweeps", json=body).raise_for_status().json()["id"]

    def get(self, path):
        return self.http.get(f"/api/sweeps/{path}").raise_for_status().json()

    def post(self, path, body=None):
        return self.http.post(f"/api/sweeps/{path}", json=body)

    def reaches(self, id, *states):
        return until(lambda: (sweep := self.get(id))["state"] in states and sweep)

    def driver(self, id):
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                words = child.cmdline()
                if words[1:3] == ["-m", "stabsearch"] and id in " ".join(words):
                    return child
        return None

    def close(self):
        for process in self._started:
            process.send_signal(signal.SIGTERM)
            process.communicate(timeout=120)
        self._started.clear()


@pytest.fixture
def server(tmp_path):
    """Not yet started."""
    made = Server(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def held_server(tmp_path_factory):
    """One sweep runs and gets nowhere, so that whatever is submitted stays in the queue."""
    made = Server(tmp_path_factory.mktemp("held"))
    try:
        made.start("--workload", "idle=idle.yaml", "--open", "tiny=width", "--max-queue", "30")
        made.held = made.submit(workload="idle")
        made.reaches(made.held, "running")
        yield made
    finally:
        made.close()
