"""The actors that run one trial: one for each rank, on whichever nodes have room."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult, TrialSpec
from stabsearch.executors.patience import Patience
from stabsearch.executors.ray.host import Host, Node, Update
from stabsearch.executors.ray.project import Project
from stabsearch.executors.ray.resources import Resources
from stabsearch.executors.worker_group import joint_result, places

# A host answers twice a second whatever its trial does, so this much silence is a frozen node.
HOST_SILENCE_SECONDS = 120.0


class HostGroup:
    """The hosts of one trial. Any of its calls raises a RayError if a node is lost."""

    def __init__(
        self, project: Project, resources: Resources, environment: dict[str, str], temp: Path | None
    ) -> None:
        self._setup = project.setup
        self._reserved = None
        options: dict[str, Any] = {
            "num_cpus": resources.cpus,
            "num_gpus": resources.gpus,
            "resources": resources.custom,
        }
        if resources.ranks > 1:
            # All or none: groups that each held a part of the GPUs would wait for each other.
            bundle = {"CPU": resources.cpus, "GPU": resources.gpus, **resources.custom}
            self._reserved = placement_group([bundle] * resources.ranks, strategy="PACK")
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._reserved)
        remote: Any = ray.remote(Host)
        self._actors = [
            remote.options(**options).remote(project, environment, temp)
            for _ in range(resources.ranks)
        ]
        self._updates: list[Update] = []

    def prepare(self, packed: Callable[[], Any]) -> None:
        """Waits for the resources, however long that takes."""
        nodes: list[Node] = ray.get([actor.node.remote() for actor in self._actors])
        # As under torchrun, a node's ranks are neighbours: device meshes rely on it.
        order = sorted(range(len(nodes)), key=lambda at: (nodes[at].name, nodes[at].gpus))
        self._nodes = [nodes[at] for at in order]
        self._actors = [self._actors[at] for at in order]
        for actor, node in zip(self._actors, self._nodes, strict=True):
            ray.get(actor.prepare.remote(None if node.sees_project else packed()))
        self._start_workers()

    def check_nodes(self) -> None:
        self._on_all("__ray_ready__")

    def begin(self, spec: TrialSpec, patience: Patience) -> None:
        if not all(self._on_all("is_usable")):
            self._start_workers()
        self._updates = self._on_all("begin", spec, patience)
        self._learn(self._updates, patience)

    def poll(self, patience: Patience) -> TrialResult | StabsearchError | None:
        running = [rank for rank, update in enumerate(self._updates) if update.outcome is None]
        polls = [self._actors[rank].poll.remote() for rank in running]
        updates = ray.get(polls, timeout=HOST_SILENCE_SECONDS)
        self._learn(updates, patience)
        for rank, update in zip(running, updates, strict=True):
            self._updates[rank] = update
        results = []
        for update in self._updates:
            if isinstance(update.outcome, StabsearchError):
                return update.outcome
            results.append(update.outcome)
        result = joint_result(results)
        if result and result.worker_lost:
            self._learn(self._on_all("stop"), patience)
        return result

    @property
    def step(self) -> int:
        return self._updates[0].step

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._reserved:
            remove_placement_group(self._reserved)

    def _start_workers(self) -> None:
        port = 0
        names = [node.name for node in self._nodes]
        each_place = places(self._setup, names, self._nodes[0].address)
        for actor, node, place in zip(self._actors, self._nodes, each_place, strict=True):
            # NCCL is quickest between GPUs that see each other. A rank's own is at its local rank.
            gpus = [gpu for each in self._nodes if each.name == node.name for gpu in each.gpus]
            started = actor.start.remote(place and replace(place, port=port), gpus if place else [])
            port = ray.get(started, timeout=HOST_SILENCE_SECONDS)

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        calls = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        answers: list[Any] = ray.get(calls, timeout=HOST_SILENCE_SECONDS)
        return answers

    def _learn(self, updates: list[Update], patience: Patience) -> None:
        for update in updates:
            with suppress(OSError):  # the driver is the one to report a full disk
                os.write(sys.stdout.fileno(), update.printed)
            patience.learn_from(update.patience)
