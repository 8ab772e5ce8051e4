"""Keep trials out of the user's experiment tracker, and out of their repositories on the Hub."""

from __future__ import annotations

import functools
from typing import Any

from .imports import Patch


def environment(scratch: str) -> dict[str, str]:
    """The variables that switch each tracker off, or keep it in `scratch`."""
    return {
        "WANDB_MODE": "disabled",
        "COMET_MODE": "DISABLED",
        "COMET_START_ONLINE": "0",
        "COMET_DISABLE_AUTO_LOGGING": "1",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "MLFLOW_TRACKING_URI": f"file://{scratch}/mlruns",
    }


def _forcing_mode(function: str, mode: str) -> Patch:
    def patch(module: Any) -> None:
        original = getattr(module, function, None)
        if original is None:  # a module of the user's own, by the same name
            return

        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            if "mode" in kwargs:
                kwargs["mode"] = mode
            return original(*args, **kwargs)

        setattr(module, function, start)

    return patch


def _keep_mlflow_local(module: Any) -> None:
    module.set_tracking_uri = lambda uri: None


def _refuse_uploads(module: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise PermissionError(
            "Permission denied: a trial may not push to the Hugging Face Hub, where its model "
            "would replace yours. Switch that off for the sweep."
        )

    for name in ("create_repo", "create_commit", "upload_folder", "upload_large_folder"):
        setattr(module, name, refuse)
        setattr(module.HfApi, name, refuse)


PATCHES: dict[str, Patch] = {
    "huggingface_hub.hf_api": _refuse_uploads,
    # An argument in the user's code would override the variables.
    "wandb": _forcing_mode("init", "disabled"),
    "swanlab": _forcing_mode("init", "disabled"),
    "neptune": _forcing_mode("init_run", "debug"),
    "mlflow": _keep_mlflow_local,
}
