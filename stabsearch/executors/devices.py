"""Find the cores and GPUs to run on, without importing torch."""

import os
import subprocess

from stabsearch.core.errors import StabsearchError

MAX_DEFAULT_CPU_WORKERS = 4


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        try:
            listed = subprocess.run(
                query, capture_output=True, text=True, check=True, timeout=30
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return []
    gpus = []
    for name in listed.replace(",", " ").split():
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break  # CUDA ignores everything from the first invalid entry on, such as -1
        gpus.append(name)
    return gpus


def worker_environments(device: str, workers: int | None) -> list[dict[str, str]]:
    """What each worker's environment adds: its share of the cores, and its GPU.

    By default there is one worker for each GPU. More workers than GPUs share them in turn.
    """
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    usual = 1 if device.startswith("cuda") else min(usable_cores(), MAX_DEFAULT_CPU_WORKERS)
    count = workers or len(gpus) or usual
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    return [
        {"OMP_NUM_THREADS": threads}
        | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
        for slot in range(count)
    ]


class OneDevice:
    """Limits differ between kinds of device, so one map must not mix them."""

    def __init__(self) -> None:
        self._first = ""

    def check(self, name: str) -> None:
        self._first = self._first or name
        if name and name != self._first:
            raise StabsearchError(
                f"Some workers run on {self._first} and others on {name}, and limits differ "
                "between devices. List GPUs of one kind in CUDA_VISIBLE_DEVICES, or set `device`."
            )
