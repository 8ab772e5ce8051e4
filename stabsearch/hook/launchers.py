"""Keep a script to its trial's GPUs and port, whatever it or its launcher asks for.

A launcher's options are changed after it has parsed them, so it does not matter how they are spelt
or which shell script starts it.
"""

from __future__ import annotations

import json
import os
import sys
from itertools import takewhile
from types import ModuleType
from typing import Any, NoReturn

from .imports import patch_on_import

PORT_VARIABLE = "STABSEARCH_PORT"
# Holds the trial's value of each of GPU_VARIABLES that it was given, as JSON.
GIVEN_VARIABLE = "STABSEARCH_GPUS"
# On ROCm, the first overrules the second.
GPU_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
LOOPBACK = "127.0.0.1"


def install() -> None:
    if PORT_VARIABLE not in os.environ:
        return
    store = type(os.environ).__setitem__

    def set_variable(environment: Any, name: Any, value: Any) -> None:
        if name in GPU_VARIABLES and name in _given():
            value = _own_gpus(name, value)
        store(environment, name, value)

    type(os.environ).__setitem__ = set_variable  # type: ignore[method-assign]
    for name, gpus in _given().items():
        os.environ[name] = os.environ.get(name, gpus)
    patch_on_import({"argparse": _patch_argparse, "torch.distributed.rendezvous": _patch_store})


def _given() -> dict[str, str]:
    given: dict[str, str] = json.loads(os.environ.get(GIVEN_VARIABLE, "{}"))
    return given


def gpus_in(listed: str) -> list[str]:
    """Return the GPUs in a list as CUDA reads it: up to the first invalid entry, such as -1."""
    names = listed.replace(",", " ").split()
    return list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def _own_gpus(variable: str, listed: str) -> str:
    """The trial's GPUs that stand in for those listed."""
    given = gpus_in(_given()[variable])
    wanted = gpus_in(listed)
    if not given:
        return ""
    if set(wanted) <= set(given):
        return ",".join(wanted)
    if all(name.isdigit() and int(name) < len(given) for name in wanted):
        return ",".join(given[int(name)] for name in wanted)
    return ",".join(_first(len(wanted), given))


def _first(count: int, given: list[str]) -> list[str]:
    if count > len(given):
        _refuse(
            f"The script asks for {count} GPUs, and a trial has {len(given)}. Set `ranks: {count}`."
        )
    return given[:count]


def _patch_argparse(argparse: ModuleType) -> None:
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(*args: Any, **kwargs: Any) -> Any:
        options, others = parse(*args, **kwargs)
        for signature, adapt in _LAUNCHERS.items():
            if all(hasattr(options, name) for name in signature):
                adapt(options, int(os.environ[PORT_VARIABLE]))
        return options, others

    argparse.ArgumentParser.parse_known_args = parse_known_args


def _adapt_torchrun(options: Any, port: int) -> None:
    _refuse_several_machines(int(str(options.nnodes).rpartition(":")[2]))
    options.rdzv_backend = "static"
    options.rdzv_endpoint = ""
    options.master_addr = LOOPBACK
    options.master_port = port


def _adapt_accelerate(options: Any, port: int) -> None:
    """Keep Accelerate to this machine and port, whatever its config file says."""
    _refuse_several_machines(options.num_machines or 1)
    options.num_machines = 1
    options.machine_rank = 0
    options.rdzv_backend = "static"
    options.main_process_ip = LOOPBACK
    options.main_process_port = port
    options.gpu_ids = "all"


def _adapt_deepspeed(options: Any, port: int) -> None:
    """Keep DeepSpeed to the trial's port and GPUs. It takes them by number, visible or not."""
    hostfile = getattr(options, "hostfile", "")
    nodes = getattr(options, "num_nodes", -1)
    if nodes < 0 and os.path.isfile(hostfile):
        with open(hostfile) as lines:
            nodes = sum("slots=" in line.partition("#")[0] for line in lines)
    _refuse_several_machines(nodes)
    options.hostfile = os.devnull
    options.master_port = port
    variable = next((name for name in GPU_VARIABLES if gpus_in(_given().get(name, ""))), None)
    if variable is None:
        return
    gpus = _numbered(variable)
    included = gpus_in(getattr(options, "include", "").partition(":")[2])
    if options.num_gpus > 0 or included:
        gpus = _first(len(included) or options.num_gpus, gpus)
    options.include = f"localhost:{','.join(gpus)}"
    options.exclude = ""
    options.num_gpus = options.num_nodes = -1


# Each is known by options that no other program has.
_LAUNCHERS = {
    ("training_script", "nnodes", "rdzv_endpoint"): _adapt_torchrun,
    ("training_script", "num_machines", "main_process_port"): _adapt_accelerate,
    ("user_script", "num_gpus", "master_port"): _adapt_deepspeed,
}


def _numbered(variable: str) -> list[str]:
    """Name the trial's GPUs by number from now on, here and in the processes started from here."""
    gpus = gpus_in(_given()[variable])
    if all(name.isdigit() for name in gpus):
        return gpus
    import subprocess  # which most scripts would not load

    listing = subprocess.getoutput("nvidia-smi --query-gpu=uuid --format=csv,noheader").split()
    numbers = [str(at) for name in gpus for at, uuid in enumerate(listing) if uuid.startswith(name)]
    if len(numbers) != len(gpus):
        _refuse(
            f"DeepSpeed's launcher takes GPUs by number, and nvidia-smi gives none for "
            f"{', '.join(gpus)}. Start the script with torchrun."
        )
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # that of nvidia-smi
    os.environ[GIVEN_VARIABLE] = json.dumps({variable: ",".join(numbers)})
    os.environ[variable] = ",".join(numbers)
    return numbers


def _patch_store(rendezvous: Any) -> None:
    """A script that starts its own ranks has them meet on the trial's port."""
    create = rendezvous._create_c10d_store
    ports: list[int] = []

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        ports.append(port)
        # Under torchrun, the launcher holds the store. A second port is that of another group.
        if port == ports[0] and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            hostname = LOOPBACK
            port = int(os.environ[PORT_VARIABLE])
        return create(hostname, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def _refuse_several_machines(count: int) -> None:
    if count > 1:
        _refuse(
            f"The launcher asks for {count} machines, and a script's trial runs on one machine. "
            "Launch it on one, and keep the batch size by accumulating gradients."
        )


def _refuse(reason: str) -> NoReturn:
    """Print the reason and exit.

    Not an exception: this may run as Python starts, or inside the script's own `try`.
    """
    print(reason, file=sys.stderr, flush=True)
    os._exit(2)
