"""Find the cores and GPUs to run on, without importing torch."""

import os
import re
import subprocess
import sys

from stabsearch.core.errors import StabsearchError
from stabsearch.hook.launchers import gpus_in

MAX_DEFAULT_CPU_WORKERS = 4
# One of these exists wherever there is a driver: NVIDIA's, AMD's, or Windows's under WSL.
DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_ASK_NVIDIA = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
_ASK_TORCH = [sys.executable, "-P", "-c", "import torch; print(*range(torch.cuda.device_count()))"]
_MEMORY_OR_BOARD = re.compile(r"[- ](\d+ ?GB|SXM\d*|PCIE|HBM\w*|NVL)\b", re.IGNORECASE)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def gpu_variable() -> str:
    """Return the variable that lists the GPUs. On ROCm, HIP's overrules CUDA's."""
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    listed = os.environ.get(gpu_variable())
    if listed is None:
        has_driver = any(map(os.path.exists, DRIVER_FILES))
        listed = _output_of(_ASK_NVIDIA) or (_output_of(_ASK_TORCH) if has_driver else "")
    return gpus_in(listed)


def _output_of(command: list[str]) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=120
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def default_workers(device: str, gpus: int, ranks: int = 1) -> int:
    """As many as the GPUs hold; or one on a GPU that is named; or a few on the CPU."""
    if device in ("auto", "cuda") and gpus:
        processes = gpus
    elif device.startswith("cuda"):
        processes = 1
    else:
        processes = min(usable_cores(), MAX_DEFAULT_CPU_WORKERS)
    return max(1, processes // ranks)


def worker_environments(device: str, workers: int | None, ranks: int = 1) -> list[dict[str, str]]:
    """What each worker's environment adds: each rank's share of the cores, and the ranks' GPUs.

    More workers than the GPUs hold share them in turn.
    """
    gpus = _gpus_for(device)
    if 0 < len(gpus) < ranks:
        raise too_few_gpus(len(gpus), ranks)
    sets = [gpus[start : start + ranks] for start in range(0, len(gpus) - ranks + 1, ranks)]
    count = workers or default_workers(device, len(gpus), ranks)
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // (count * ranks))))
    if device == "cpu":
        sets = [[]]  # or a Trainer, or a script, would take a GPU all the same
    return [
        {"OMP_NUM_THREADS": threads}
        | ({gpu_variable(): ",".join(sets[slot % len(sets)])} if sets else {})
        for slot in range(count)
    ]


def _gpus_for(device: str) -> list[str]:
    """Return the workers' GPUs: with `cuda:N` only that one, so that none strays onto the first."""
    kind, _, number = device.partition(":")
    if not number:
        return [] if kind == "cpu" else visible_gpus()
    if gpu_variable() not in os.environ:
        return [number]
    gpus = visible_gpus()
    if int(number) >= len(gpus):
        raise StabsearchError(
            f"device is '{device}', but {gpu_variable()} lists {len(gpus)} GPUs, which count from "
            "0. Correct one of them."
        )
    return [gpus[int(number)]]


def too_few_gpus(found: int, ranks: int) -> StabsearchError:
    return StabsearchError(
        f"{ranks} ranks need a GPU each, but this machine shows {found}. Lower `ranks`, check "
        "CUDA_VISIBLE_DEVICES, or use `device: cpu`."
    )


def device_kind(name: str) -> str:
    """The chip, which decides the arithmetic. Ray, too, takes a 40 GB and an 80 GB A100 for one."""
    return _MEMORY_OR_BOARD.sub("", name)


class OneDevice:
    """Refuses a second kind of device in one map, since limits differ between them."""

    def __init__(self) -> None:
        self._first = ""

    def check(self, name: str) -> None:
        self._first = self._first or name
        if name and device_kind(name) != device_kind(self._first):
            raise StabsearchError(
                f"Some workers run on {self._first} and others on {name}, and limits differ "
                "between devices. List GPUs of one kind in CUDA_VISIBLE_DEVICES, or set `device`."
            )
