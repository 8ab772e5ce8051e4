"""Ranks that take themselves to be on several nodes, at a second loopback address."""

import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from executors.support import DEADLINE_SECONDS, notes, spec
from gpu import ranked

from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.patience import Patience
from stabsearch.executors.ray import host_group
from stabsearch.executors.ray.host import Node
from stabsearch.executors.worker import Worker
from stabsearch.executors.worker_group import places
from stabsearch.runners.factory.loop import run_trial

FIRST_NODE = "127.0.0.2"


def setup_of(folder, ranks):
    return WorkerSetup(
        factory=f"{ranked.__file__}:build",
        device="cpu",
        base_dir=Path(ranked.__file__).parent,
        log_path=folder / "workers.log",
        ranks=ranks,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux answers at all of 127/8")
def test_they_train_with_no_store_left_open(tmp_path):
    setup, port, workers = setup_of(tmp_path, 2), 0, []
    environment = {"GLOO_SOCKET_IFNAME": "lo", "RANK_NOTES": str(tmp_path)}
    with ExitStack() as stack:
        log = stack.enter_context(setup.log_path.open("ab"))
        for place in places(setup, ["a", "b"], FIRST_NODE):
            place = replace(place, port=port)
            workers.append(Worker(setup, environment, log, Patience(None), rendezvous=place))
            port = stack.enter_context(closing(workers[-1])).port
        for form in ("groups", "fsdp", "float8"):
            trial = spec(lr=0.3, batch_size=32, form=form)
            for worker in workers:
                worker.begin(trial)
            alone = run_trial(ranked.build, spec(lr=0.3, batch_size=32), torch.device("cpu"))
            for worker in workers:
                while not (result := worker.read()):
                    assert worker.channel.poll(DEADLINE_SECONDS)
                assert result.outcome == "stable", result.detail
                assert result.losses == pytest.approx(alone.losses, rel=1e-3)
        processes = [psutil.Process(each["pid"]) for each in notes(tmp_path, "calls")]
        sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}  # gloo's


def test_the_ranks_of_a_node_are_numbered_together(tmp_path, monkeypatch):
    """Hybrid sharding and tensor parallelism take neighbouring ranks to share a node."""
    started = {}

    def actor(name, gpu):
        def start(place, gpus):
            started[place.rank] = name, gpus[place.local_rank], gpu
            return 1

        node = Node(name=name, address=FIRST_NODE, gpus=[gpu], sees_project=True)
        methods = {"node": lambda: node, "prepare": id, "start": start}
        return SimpleNamespace(**{key: SimpleNamespace(remote=methods[key]) for key in methods})

    monkeypatch.setattr(host_group.ray, "get", lambda value, timeout=None: value)
    group = object.__new__(host_group.HostGroup)
    group._setup = setup_of(tmp_path, 4)
    group._actors = [actor("b", "1"), actor("a", "0"), actor("b", "0"), actor("a", "3")]
    group.prepare(None)
    assert [started[rank][0] for rank in range(4)] in (list("aabb"), list("bbaa"))
    assert all(used == given for _, used, given in started.values())
