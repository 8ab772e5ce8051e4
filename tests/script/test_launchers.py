"""A script's trial keeps to its own GPUs and port, whatever its launcher or its code asks for."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
from executors.support import spec

from stabsearch.core.command import Command
from stabsearch.runners.script.environment import own_port
from stabsearch.runners.script.run_script import run_script_trial

TRAIN = """
import json, os, sys
{before}
names = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_PORT"
with open({notes!r}, "a") as file:
    file.write(json.dumps({{name: os.environ.get(name) for name in names}}) + "\\n")
for step in range(1, 30):
    print(f"step {{step}} loss {{1 / step}}")
"""
# How DeepSpeed's launcher, which needs a GPU, chooses its GPUs and its port.
DEEPSPEED = """
import argparse, os, subprocess, sys
parser = argparse.ArgumentParser()
parser.add_argument("-H", "--hostfile", default="/job/hostfile")
parser.add_argument("-i", "--include", default="")
parser.add_argument("-e", "--exclude", default="")
parser.add_argument("--num_nodes", type=int, default=-1)
parser.add_argument("--num_gpus", type=int, default=-1)
parser.add_argument("--master_port", type=int, default=29500)
parser.add_argument("user_script")
parser.add_argument("user_args", nargs=argparse.REMAINDER)
args = parser.parse_args()
visible = os.environ.pop("CUDA_VISIBLE_DEVICES")
if not (args.include or args.exclude or args.num_gpus > 0):
    args.include = f"localhost:{visible}"
assert not (args.include and max(args.num_nodes, args.num_gpus) >= 0)
slots = map(int, args.include.split(":")[1].split(",")) if args.include else range(args.num_gpus)
chosen = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, slots)), "MASTER_PORT": str(args.master_port)}
# -I, so that only what the launcher chose is seen.
command = [sys.executable, "-I", args.user_script]
sys.exit(subprocess.call(command, env={**os.environ, **chosen}))
"""
BY_ADDRESS = """
import torch.distributed as dist
dist.init_process_group("gloo", "tcp://{}", rank=0, world_size=1)
"""
BY_VARIABLES = """
import torch.distributed as dist
os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "{}".split(":")
dist.init_process_group("gloo", rank=0, world_size=1)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch, tmp_path_factory):
    """Runs a trial that was given GPUs 2 and 3. Gives its result, and what its script saw."""
    notes = tmp_path_factory.mktemp("cache") / "notes"
    monkeypatch.setenv("TORCH_HOME", str(notes.parent))  # where a trial may write
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name, text in {
        "deepspeed": f"#!{sys.executable}\n{DEEPSPEED}",
        "nvidia-smi": "#!/bin/sh\nprintf 'GPU-aa11\\nGPU-bb22\\nGPU-cc33\\n'\n",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(line, before=""):
        (tmp_path / "train.py").write_text(TRAIN.format(before=before, notes=str(notes)))
        (tmp_path / "run.sh").write_text(line)
        result = run_script_trial(Command(argv=("sh", "run.sh")), tmp_path, spec(), id)
        return result, json.loads(notes.read_text().splitlines()[0]) if notes.exists() else None

    return run


@pytest.fixture
def jobs_port():
    """That of the user's own job, which is running."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server.getsockname()[1]
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("", "2,3"),
        ("--num_gpus 2", "2,3"),
        ("--num_nodes=1 --num_gpus=1", "2"),
        ("-i localhost:0,1 --master_port 29500", "2,3"),
    ],
)
def test_deepspeed_gets_the_trials_gpus_and_port(launch, options, gpus):
    result, seen = launch(f"deepspeed {options} train.py --num_gpus 8")
    assert (result.outcome, seen["CUDA_VISIBLE_DEVICES"]) == ("stable", gpus), result.detail
    assert seen["MASTER_PORT"] != "29500"


def test_deepspeed_gets_numbers_for_uuids(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb22,GPU-cc")
    result, seen = launch("deepspeed train.py")
    assert result.outcome == "stable", result.detail
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["CUDA_DEVICE_ORDER"]) == ("1,2", "PCI_BUS_ID")


@pytest.mark.parametrize(
    ("line", "gpus", "words"),
    [
        ("deepspeed --num_gpus 4 train.py", "2,3", "`ranks: 4`"),
        ("CUDA_VISIBLE_DEVICES=0,1,2 python train.py", "2,3", "`ranks: 3`"),
        ("deepspeed --num_nodes 2 train.py", "2,3", "one machine"),
        ("deepspeed train.py", "MIG-77c2", "torchrun"),
    ],
)
def test_what_cannot_be_kept_to_the_trials_gpus_is_refused(launch, monkeypatch, line, gpus, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    result, seen = launch(line)
    assert (result.outcome, seen) == ("error", None)
    assert words in result.detail


@pytest.mark.parametrize(
    ("line", "before", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 python train.py", "", "2,3"),
        ("CUDA_VISIBLE_DEVICES=1 python train.py", "", "3"),
        ("unset CUDA_VISIBLE_DEVICES; python train.py", "", "2,3"),
        ("python train.py", "os.environ['CUDA_VISIBLE_DEVICES'] = '7'", "2"),
        ("python train.py", "os.environ['CUDA_VISIBLE_DEVICES'] = '-1'", ""),
    ],
)
def test_a_script_that_names_gpus_gets_the_trials(launch, line, before, gpus):
    assert launch(line, before)[1]["CUDA_VISIBLE_DEVICES"] == gpus


@pytest.mark.slow
def test_accelerates_config_does_not_choose_the_gpus_or_the_port(launch, tmp_path, jobs_port):
    pytest.importorskip("accelerate")
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU",
        "num_processes": 2,
        "gpu_ids": "0,1",
        "main_process_port": jobs_port,
    }
    (tmp_path / "accelerate.json").write_text(json.dumps(config))
    result, seen = launch("accelerate launch --config_file accelerate.json train.py")
    assert (result.outcome, seen["CUDA_VISIBLE_DEVICES"]) == ("stable", "2,3"), result.detail
    assert int(seen["MASTER_PORT"]) not in (29500, jobs_port)


@pytest.mark.parametrize(
    ("line", "before"),
    [
        ("python -m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint {} train.py", ""),
        ("python train.py", BY_ADDRESS),
        ("python train.py", BY_VARIABLES),
    ],
    ids=["torchrun", "tcp", "environment"],
)
def test_a_trial_does_not_meet_the_users_job_on_its_port(launch, jobs_port, line, before):
    address = f"127.0.0.1:{jobs_port}"
    result, _ = launch(f"timeout 120 {line.format(address)}", before.format(address))
    assert result.outcome == "stable", result.detail


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has names for a claim")
def test_two_trials_are_not_given_a_port_that_neither_has_opened_yet(monkeypatch):
    create_server = socket.create_server
    with own_port() as first:
        offers = iter([first, 0])
        monkeypatch.setattr(
            socket, "create_server", lambda at: create_server((at[0], next(offers)))
        )
        with own_port() as second:
            assert second != first
