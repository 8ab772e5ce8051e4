"""What each trial asks of Ray, and how many fit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from stabsearch.config.schema import Ray
from stabsearch.core.errors import StabsearchError
from stabsearch.executors.devices import default_workers, too_few_gpus, usable_cores, visible_gpus

# The search gains little from more at once, and a cluster is usually shared.
MAX_DEFAULT_WORKERS = 64
_GPU_KIND = "accelerator_type:"


@dataclass(frozen=True, kw_only=True)
class Resources:
    workers: int
    ranks: int = 1
    # For each rank.
    cpus: float
    gpus: float
    custom: dict[str, float] = field(default_factory=dict)

    def on_one_host(self) -> Self:
        """Return the resources of a script, which starts its own ranks on one host."""
        return replace(self, ranks=1, cpus=self.cpus * self.ranks, gpus=self.gpus * self.ranks)


def is_private(options: Ray) -> bool:
    """Whether Ray is started for this sweep alone, on this machine."""
    return options.address in (None, "local")


def on_this_machine(device: str, workers: int | None, options: Ray, ranks: int = 1) -> Resources:
    """Return what trials ask of a private Ray.

    By default, the share that the local executor would give.
    """
    found = len(visible_gpus())
    gpus = options.gpus
    if gpus is None:
        sharers = math.ceil((workers or 1) / found) if found and device != "cpu" else math.inf
        gpus = math.floor(1000 / sharers) / 1000
        gpus = math.ceil(gpus) if ranks > 1 else gpus  # NCCL refuses two ranks on one GPU
    if gpus and 0 < found < ranks:
        raise too_few_gpus(found, ranks)
    if math.ceil(gpus) > found:
        raise StabsearchError(
            f"ray.gpus asks for {gpus:g} a trial, but this machine shows {found}. Lower it, "
            "check CUDA_VISIBLE_DEVICES, or give a cluster's `ray.address`."
        )
    if gpus:
        fit = _gpu_places(found, gpus) // ranks
        workers = min(workers or fit, fit)
    elif not workers:
        usual = default_workers("cpu", 0, ranks)
        workers = max(1, int(usable_cores() / options.cpus / ranks)) if options.cpus else usual
    cpus = options.cpus or max(1, usable_cores() // (workers * ranks))
    return Resources(workers=workers, ranks=ranks, cpus=cpus, gpus=gpus)


def on_cluster(
    nodes: Sequence[Mapping[str, float]],
    device: str,
    workers: int | None,
    options: Ray,
    ranks: int = 1,
) -> Resources:
    """Return what trials ask of a cluster, even beyond what fits: an autoscaler may add nodes."""
    gpus = options.gpus
    cpus = options.cpus or 1
    if gpus is None:
        gpus = device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes))
    # Limits differ between devices, so a mixed cluster lends its commonest kind of GPU.
    kinds = Counter[str]()
    for node in nodes if gpus else ():
        kinds.update({name: int(node.get("GPU", 0)) for name in node if name.startswith(_GPU_KIND)})
    resources = {max(sorted(kinds), key=kinds.__getitem__): 0.001} if len(kinds) > 1 else {}
    fit = sum(
        min(int(node.get("CPU", 0) / cpus), _gpu_places(node.get("GPU", 0), gpus))
        for node in nodes
        if resources.keys() <= node.keys()
    )
    workers = workers or min(max(1, fit // ranks), MAX_DEFAULT_WORKERS)
    return Resources(workers=workers, ranks=ranks, cpus=cpus, gpus=float(gpus), custom=resources)


def _gpu_places(count: float, share: float) -> int:
    """Count the shares that the GPUs hold. A fraction is never pieced together from two."""
    if not share:
        return 10**6
    return int(count) * int(1 / share + 1e-9) if share < 1 else int(count / share)
