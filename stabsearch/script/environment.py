"""What a swept script's environment adds."""

import os
import socket
import sys
from pathlib import Path

TRIAL_FILE = "stabsearch-trial.jsonl"
# Dozens of cut-off trials do not belong in anyone's experiment tracker.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}


def trial_environment(trial_dir: Path) -> dict[str, str]:
    port = str(_free_port())
    return {
        **_TRACKERS_OFF,
        "MLFLOW_TRACKING_URI": (trial_dir / "mlruns").as_uri(),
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
