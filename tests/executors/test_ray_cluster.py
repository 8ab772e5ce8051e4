"""Sweeps that join a running cluster."""

import json
import shutil
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from executors.support import DEADLINE_SECONDS, DESCENT, collect_until, notes, spec

import stabsearch as ss
from experiments.faults import kills
from stabsearch.config.schema import Config
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.choose import open_executor
from stabsearch.executors.ray.executor import loopback_environment
from stabsearch.processes.child import Child

# While the file `hold` exists, a trial waits: on any node, or on the one that the file names.
WITNESS = """
import json, os, subprocess, sys, time
from pathlib import Path
from library import regression
from stabsearch.core.seeds import seed_for
from stabsearch.core.trial import Kind

FOLDER = Path((Path(__file__).parent / "data" / "folder.txt").read_text())

def note(name, **facts):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\\n")

def build(trial):
    node, hold = os.environ.get("NODE", ""), FOLDER / "hold"
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    note("trials", seed=trial.seed, node=node, gpu=gpu, file=__file__)
    is_trial = trial.lr > 1e-4 and trial.seed != seed_for(0, Kind.PREFLIGHT)
    if is_trial and hold.exists() and hold.read_text() in ("", node):
        sleeper = [sys.executable, "-c", "import time; time.sleep(900)"]
        note("held", seed=trial.seed, child=subprocess.Popen(sleeper, start_new_session=True).pid)
        while hold.exists():
            time.sleep(0.02)
    while is_trial and hold.exists() and not (FOLDER / "held").exists():
        time.sleep(0.02)  # or the sweep might end before that node has had a trial
    return regression.build(trial)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    scratch = Path(tempfile.mkdtemp(prefix="ss-", dir="/tmp"))
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        environment = loopback_environment(scratch, stack)
        for name, value in environment.items():  # HOME also holds the cluster's token
            patch.setenv(name, value)
        log = stack.enter_context((tmp_path_factory.mktemp("cluster") / "log").open("ab"))
        # Without this checkout on their path, the nodes depend on the package being sent.
        nodes = Child("two_nodes", log, {"PYTHONPATH": str(Path(__file__).parent)}, scratch)
        stack.callback(nodes.close)
        assert nodes.channel.poll(DEADLINE_SECONDS)
        yield nodes, nodes.channel.recv()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Code at a path that only the driver can reach, since it starts at its own directory."""
    root = tmp_path / "project"
    for name in ("library", "data"):
        (root / name).mkdir(parents=True)
    (root / "model.py").write_text(WITNESS)
    shutil.copy(kills.WORKLOAD.removesuffix(":build"), root / "library")
    (root / "data" / "folder.txt").write_text(str(tmp_path))
    (root / ".gitignore").write_text("data/\n")
    monkeypatch.chdir(tmp_path)
    return Path("/proc/self/cwd/project")


@pytest.mark.slow
def test_trials_of_half_a_gpu_land_on_both_declared_gpus(cluster, project, tmp_path):
    gpus = ["0", "0", "1", "1"]
    config = Config(executor="ray", ray={"address": cluster[1], "gpus": 0.5, "cpus": 0.5})
    factory, log = f"{project.resolve()}/model.py:build", tmp_path / "workers.log"
    setup = WorkerSetup(factory=factory, device="cpu", base_dir=tmp_path, log_path=log)
    (tmp_path / "hold").touch()
    with closing(open_executor(config, setup)) as executor:
        collect_until(executor, lambda results: executor.slots > 1)
        assert executor.slots == len(gpus)
        for ticket in range(executor.slots):
            executor.submit(ticket, spec(seed=ticket))
        collect_until(executor, lambda results: len(notes(tmp_path, "held")) == len(gpus))
    assert sorted(each["gpu"] for each in notes(tmp_path, "trials")) == gpus
    # The nodes see this path, so the code runs in place.
    assert {each["file"] for each in notes(tmp_path, "trials")} == {factory.removesuffix(":build")}
    # The cluster lives on, and nothing of ours in it.
    pids = [each[key] for each in notes(tmp_path, "held") for key in ("pid", "child")]
    assert kills.wait_for(lambda: not any(map(psutil.pid_exists, pids)), seconds=60)


@pytest.mark.slow
def test_ranks_span_nodes_and_a_sweep_loses_nothing_when_one_is_killed(cluster, project, tmp_path):
    """The head has room for two ranks, and the other node for one."""
    (tmp_path / "hold").write_text("mortal")
    config = {
        "workload": "model.py:build",
        "ranks": 3,
        "space": {"lr": [0.01, 0.02], "warmup_steps": 0, "batch_size": 6},
        "trial_steps": 10,
        "budget": {"trials": 2},
        "confirm": False,
        "scan": False,
        "device": "cpu",
    }
    (project / "sweep.json").write_text(json.dumps(config))
    with ThreadPoolExecutor() as threads:
        sweep = threads.submit(
            ss.search,
            project / "sweep.json",
            out="ray",
            executor="ray",
            ray={"address": cluster[1]},
        )
        try:
            kills.wait_for(lambda: sweep.done() or notes(tmp_path, "held"))
            assert not sweep.done(), sweep.result()
            (held,), ranks = (
                notes(tmp_path, "held"),
                {each["pid"] for each in notes(tmp_path, "trials")},
            )
            psutil.Process(held["pid"]).kill()
        finally:
            (tmp_path / "hold").unlink()
        assert kills.wait_for(lambda: not any(map(psutil.pid_exists, [*ranks, held["child"]])), 60)
        result = sweep.result()
    assert len(ranks) == 3
    assert {each["node"] for each in notes(tmp_path, "trials")} == {"", "mortal"}
    assert list(result.trials.outcome) == ["stable"] * 2
    assert list(result.trials.seed).count(held["seed"]) == 1


@pytest.mark.slow
def test_a_script_travels_with_what_it_imports(cluster, project, tmp_path, monkeypatch):
    for name in ("configs", "scripts"):
        (project / name).mkdir()
    (project / "scripts" / "train.py").write_text("import curvature" + DESCENT)
    config = {
        "command": [sys.executable, "../scripts/train.py", "{lr}", "{seed}"],
        "trial_steps": 30,
    }
    (project / "configs" / "sweep.json").write_text(json.dumps(config))
    (project / "library" / "curvature.py").touch()
    monkeypatch.syspath_prepend(project / "library")
    result = ss.search(
        project / "configs" / "sweep.json",
        out=tmp_path / "sweep",
        executor="ray",
        ray={"address": cluster[1]},
        workers=1,
        budget={"trials": 10},
        confirm={"runs": 2, "steps": 60},
    )
    assert result.status == "recommended"
    assert result.recommended["lr"] < 0.25


@pytest.mark.slow
def test_a_sweep_outlasts_a_node_and_agrees_with_the_local_executor(cluster, project, tmp_path):
    (nodes, address), mortal = cluster, "mortal"
    config = {
        "workload": "model.py:build",
        "space": {"lr": {"low": 1e-3, "high": 30}, "warmup_steps": 0, "batch_size": [2, 64]},
        "trial_steps": 30,
        "budget": {"trials": 60},
        "confirm": {"runs": 3, "steps": 60},
        "device": "cpu",
        "stall_timeout": 600,
    }
    (project / "sweep.json").write_text(json.dumps(config))
    with ThreadPoolExecutor() as threads:
        (tmp_path / "hold").write_text(mortal)
        sweep = threads.submit(
            ss.search, project / "sweep.json", out="ray", executor="ray", ray={"address": address}
        )
        try:
            kills.wait_for(lambda: sweep.done() or notes(tmp_path, "held"))
            assert not sweep.done(), sweep.result()
            (held,) = notes(tmp_path, "held")
            nodes.send("kill")
            assert nodes.channel.recv() == "killed"
            assert kills.wait_for(lambda: not psutil.pid_exists(held["child"]))
        finally:
            (tmp_path / "hold").unlink()
        on_ray = sweep.result()

    began = notes(tmp_path, "trials")
    assert not any(each["file"].startswith(("/proc", str(tmp_path))) for each in began)
    tries = [each["node"] for each in began if each["seed"] == held["seed"]]
    assert [node == mortal for node in tries] == [True, False]
    assert list(on_ray.trials.seed).count(held["seed"]) == 1
    assert all(Outcome(name).is_evidence for name in on_ray.trials.outcome)
    assert (on_ray.status, on_ray.cost.search_trials) == ("recommended", 60)

    local = ss.search(project / "sweep.json", out="local", workers=1, confirm=False).region
    assert (on_ray.region.lr_limit_low <= local.lr_limit_high).all()
    assert (local.lr_limit_low <= on_ray.region.lr_limit_high).all()
    assert local.lr_limit_high[0] < on_ray.region.lr_limit_low[1]  # the map has a shape to agree on


def test_an_address_where_nothing_answers_is_refused_at_once(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ray = {"address": f"127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(StabsearchError, match="No Ray answers at"):
            ss.search(kills.WORKLOAD, out=tmp_path / "sweep", executor="ray", ray=ray)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ray": {"address": "127.0.0.1:1"}}, "Add `executor: ray`"),
        ({"executor": "ray", "device": "cuda:1"}, "Use `device: cuda`"),
        ({"executor": "ray", "ray": {"gpus": 1.5}}, "whole number"),
    ],
)
def test_settings_that_ray_would_ignore_are_refused(tmp_path, config, message):
    with pytest.raises(StabsearchError, match=message):
        ss.search(kills.WORKLOAD, out=tmp_path / "sweep", **config)
