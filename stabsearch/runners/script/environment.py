"""What a swept script's environment adds."""

import errno
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stabsearch.hook.launchers import GIVEN_VARIABLE, GPU_VARIABLES, LOOPBACK, PORT_VARIABLE

TRIAL_FILE = "stabsearch-trial.jsonl"


def trial_environment(trial_dir: Path, port: int) -> dict[str, str]:
    gpus = {name: os.environ[name] for name in GPU_VARIABLES if name in os.environ}
    return {
        "STABSEARCH_TRIAL_FILE": str(trial_dir / TRIAL_FILE),
        GIVEN_VARIABLE: json.dumps(gpus),
        **dict.fromkeys([PORT_VARIABLE, "MASTER_PORT", "PET_MASTER_PORT"], str(port)),
        "PATH": search_path(),
    }


def search_path() -> str:
    """PATH, ending with our virtual environment, which may be in use without being activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


@contextmanager
def own_port() -> Iterator[int]:
    """A free port, which no other trial on this machine is given until the block ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        while True:
            with socket.create_server((LOOPBACK, 0)) as probe:
                port: int = probe.getsockname()[1]
            if sys.platform != "linux":
                break
            try:
                claim.bind(f"\0stabsearch-port-{port}")  # a name that only one process can hold
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                break
        yield port
