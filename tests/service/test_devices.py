"""Two real sweeps at once, on GPU ids that are fake. The first id is the stand-in device."""

import os
import re

import pytest
import torch
from manual import ROOT
from service.conftest import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="the stand-in needs it newer"),
]

STAND_IN = """
import os, sys
if os.environ["CUDA_VISIBLE_DEVICES"] == "4" and "worker_main" in " ".join(sys.orig_argv):
    from gpu.second_device import DEVICE
    from stabsearch.runners.factory import precision
    precision.resolve_device = lambda *_: DEVICE
"""
WORKLOAD = """
import os
import torch
import stabsearch as ss
from tiny import build as gated

def build(trial):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    print(f"sees {os.environ['CUDA_VISIBLE_DEVICES']} among {ranks};", flush=True)
    model = gated(trial).model
    inputs = torch.randn(64, 4)
    return ss.Workload(
        model=model,
        data=torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)),
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )
"""
CONFIG = """
workload: seeing.py:build
space: {lr: [0.03, 0.1, 30], warmup_steps: 0}
trial_steps: 20
job_steps: 40
budget: {trials: 4}
confirm: {runs: 1}
stall_timeout: 10m
"""
NEW_KEYS = {"job_samples": 1600, "space.optimizer.momentum": [0, 0.5]}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The server, and the ids of a sweep on one GPU and of one with two ranks."""
    server = Server(tmp_path_factory.mktemp("devices"))
    (site := server.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(STAND_IN)
    (server.folder / "seeing.py").write_text(WORKLOAD)
    (server.folder / "seeing.yaml").write_text(CONFIG)
    paths = os.pathsep.join([str(site), str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    try:
        server.allow(0)
        environment = {"CUDA_VISIBLE_DEVICES": "4,7,9", "PYTHONPATH": paths}
        server.start("--workload", "seeing=seeing.yaml", env=environment)
        ids = server.submit(NEW_KEYS, "seeing"), server.submit({"ranks": 2}, "seeing")
        # Neither can end until both have reached their factory.
        server.until(lambda: all(seen_by(server, id) for id in ids))
        server.allow()
        for id in ids:
            assert server.reaches(id, "done", "failed")["error"] is None
        yield server, *ids
    finally:
        server.close()


def seen_by(server, id):
    """The GPUs that its factory could see, and the number of its ranks."""
    return set(re.findall(r"sees (\S*) among (\d);", server.http.get(f"/api/sweeps/{id}/log").text))


def test_two_sweeps_run_at_once_and_each_sees_only_its_own_gpus(swept):
    server, single, ranked = swept
    assert [server.get(id)["gpus"] for id in (single, ranked)] == [["4"], ["7", "9"]]
    assert [seen_by(server, id) for id in (single, ranked)] == [{("4", "1")}, {("7,9", "2")}]


def test_a_sweep_with_ranks_recommends_a_rate_below_those_that_failed(swept):
    server, _, ranked = swept
    assert server.get(f"{ranked}/report")["recommended"]["lr"] < 30
    trials = server.get(f"{ranked}/trials")["trials"]
    assert {trial["lr"] for trial in trials if trial["outcome"] in ("nonfinite", "diverged")} == {
        30
    }


def test_the_report_of_another_device_is_served(swept):
    server, single, _ = swept
    report = server.get(f"{single}/report")
    assert (report["status"], report["environment"]["device"]) == ("recommended", "second")
    assert {trial["device"] for trial in server.get(f"{single}/trials")["trials"]} == {"second"}
    assert "<svg" in server.http.get(f"/api/sweeps/{single}/report.html").text
    assert "<svg" in server.http.get(f"/api/page/sweeps/{single}").json()["report"]


def test_a_request_sets_the_jobs_samples_and_the_optimizers_options(swept):
    server, single, _ = swept
    report = server.get(f"{single}/report")
    assert report["job_steps"] == 1600 // 32
    assert [choice["axis"] for choice in report["choices"]] == ["optimizer.momentum"]
