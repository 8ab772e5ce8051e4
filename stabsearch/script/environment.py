"""What a swept script's environment adds."""

import os
import socket
import sys
from pathlib import Path

TRIAL_FILE = "stabsearch-trial.jsonl"


def trial_environment(trial_dir: Path) -> dict[str, str]:
    port = str(_free_port())
    return {
        "STABSEARCH_TRIAL_FILE": str(trial_dir / TRIAL_FILE),
        # Trials side by side would otherwise meet on torchrun's default port.
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
        # For a virtual environment that is in use without having been activated.
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)]),
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
