"""The guard under torchrun."""

import json
import math
import socket
import sys

import psutil
import pytest

from stabsearch.processes.job import Job

pytestmark = pytest.mark.slow

RANKS = """
import os, pathlib, torch, torch.distributed as dist, stabsearch as ss
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def rewound(model):
    # A gradient is NaN on rank 1 alone, and both go back to what they held before.
    optimizer = torch.optim.AdamW(model.parameters())
    del os.environ["STABSEARCH_TRIAL_FILE"]
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_dir="snapshots")
    os.environ["STABSEARCH_TRIAL_FILE"] = "trial"
    held = {}
    for step in range(1, 43):
        loss = model(torch.randn(4, 2)).square().mean()
        optimizer.zero_grad()
        (loss * (float("nan") if (rank, step) == (1, 40) else 1)).backward()
        optimizer.step()
        guard.step(loss)
        tensors = [t for p in model.parameters() for t in (p, *optimizer.state[p].values())]
        held[step] = [getattr(t, "_local_tensor", t).tolist() for t in tensors]
    (rewind,) = guard.rewinds
    return held[40] == held[rewind.to_step] != held[42]


results = [rewound(model)]
if torch.__version__ >= "2.6":
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    results.append(rewound(fully_shard(torch.nn.Linear(2, 3), mesh=mesh)))
pathlib.Path(f"rewound{rank}").write_text(str(all(results)))
guard = ss.Guard(model, optimizer)
try:
    for step in range(1, 1000):
        loss = model(torch.randn(4, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Added late, so that no gradient carries it to the other rank.
        guard.step(loss + float("nan") if (rank, step) == (1, 5) else loss)
except ss.TrainingBroke as error:
    pathlib.Path(f"rank{rank}").write_text(f"{os.getpid()} {error}")
    dist.barrier()
    raise
"""


def under_torchrun(source, folder, ranks=2, **env):
    (folder / "job.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return Job([*launcher, *address, "job.py"], cwd=folder, env=env)


def test_a_nan_on_one_rank_rewinds_or_stops_both(tmp_path):
    with under_torchrun(RANKS, tmp_path, STABSEARCH_TRIAL_FILE="trial") as job:
        while job.read() is not None:
            pass
        assert job.exit_code == 1
        for rank in (0, 1):
            assert (tmp_path / f"rewound{rank}").read_text() == "True"
            pid, message = (tmp_path / f"rank{rank}").read_text().split(" ", 1)
            assert message == "Training broke at step 5: the loss is NaN on rank 1."
            assert not psutil.pid_exists(int(pid))
    records = [json.loads(line) for line in (tmp_path / "trial").read_text().splitlines()]
    assert [math.isnan(record["loss"]) for record in records] == [False] * 4 + [True]


ENDS_ON_A_STEP = """
import sys, torch, torch.distributed as dist, stabsearch as ss
dist.init_process_group("gloo")
model = torch.nn.Linear(2, 1)
guard = ss.Guard(model, torch.optim.SGD(model.parameters(), lr=0.01))
sys.setswitchinterval(60)  # Gloo's thread then waits for the GIL until Python shuts down
for _ in range(5):
    guard.step(1.0)
"""


def test_a_job_that_ends_on_a_guarded_step_exits_cleanly(tmp_path):
    with under_torchrun(ENDS_ON_A_STEP, tmp_path, ranks=4) as job:
        while job.read() is not None:
            pass
        assert job.exit_code == 0
