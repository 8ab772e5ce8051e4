"""Set up the hook, which keeps a trial's writes from the user's files, for a factory or a script.

A script is kept from all of them, by the kernel too. A factory is written for the sweep and may
keep records of its own, so it is only kept from losing data and from leaving checkpoints.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError
from stabsearch.hook import confine, install, trackers
from stabsearch.hook.opened import read_log

_STARTUP = Path(install.__file__).with_name("startup")
_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


@dataclass(frozen=True, kw_only=True)
class Protection:
    """The config's `writable`, whether the kernel must enforce it, and when the command began."""

    writable: tuple[Path, ...] = ()
    required: bool = True
    began: float = field(default_factory=time.time)


def isolate_this_process(scratch: Path, project: Path, protection: Protection) -> None:
    """Install the hook in this process, a worker that will load a factory."""
    os.environ.update(_environment(scratch))
    arguments = _hook_arguments(scratch, project, protection, lenient=["/"])
    tempfile.tempdir = None  # so that it follows TMPDIR
    install.install(**arguments)


def isolated_environment(scratch: Path, project: Path, protection: Protection) -> dict[str, str]:
    """The variables to add for a script that is run `confined`."""
    if protection.required and not confine.landlock_version():
        raise StabsearchError(
            "This machine's kernel cannot keep a script from changing your files: that needs "
            "Linux 5.13 or later, with Landlock on. What the script writes from Python, with "
            "torch.save or with safetensors is still kept away from them. If it writes in no "
            "other way, add --set allow_unprotected=true."
        )
    arguments = _hook_arguments(scratch, project, protection, lenient=["/dev"])
    return _environment(scratch) | hook_environment() | {install.VARIABLE: json.dumps(arguments)}


def hook_environment() -> dict[str, str]:
    """Has each Python that a command starts load the hook."""
    search_path = [str(_STARTUP), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}


def confined(argv: Sequence[str]) -> list[str]:
    """The command line that runs it under the kernel's protection."""
    return [sys.executable, "-I", "-S", confine.__file__, install.VARIABLE, *argv]


def take_opened_files(scratch: Path, *, writes_are_real: bool = True) -> dict[str, str]:
    """The user's files that were opened since the last call, each with its use."""
    log = scratch / install.OPENED_LOG
    if not log.exists():
        return {}
    opened = read_log(log.read_bytes(), writes_are_real=writes_are_real)
    log.unlink()
    return opened


def _environment(scratch: Path) -> dict[str, str]:
    (scratch / "tmp").mkdir(parents=True, exist_ok=True)
    return trackers.environment(str(scratch)) | {
        "TMPDIR": str(scratch / "tmp"),
        "TORCHINDUCTOR_CACHE_DIR": str(_compiler_cache()),
    }


def _hook_arguments(
    scratch: Path, project: Path, protection: Protection, lenient: list[str]
) -> dict[str, Any]:
    caches = [each for each in _caches() if not project.resolve().is_relative_to(each.resolve())]
    writable = [scratch, Path("/proc"), Path("/sys"), *caches, *protection.writable]
    return {
        "scratch": str(scratch.resolve()),
        "writable": [str(folder.resolve()) for folder in writable],
        "lenient": lenient,
        "began": protection.began,
        "overlaid": [],
    }


def _compiler_cache() -> Path:
    default = Path(os.environ.get("TMPDIR", "/tmp"), f"torchinductor_{os.getuid()}")
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default))


def _caches() -> list[Path]:
    """Where libraries keep downloads and compiled kernels. Some jobs save elsewhere in ~/.cache."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (a container's user may have none)
    root = Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"))
    folders = [
        Path(os.environ.get("HF_HOME", root / "huggingface")),
        Path(os.environ.get("TORCH_HOME", root / "torch")),
        root / "torch_extensions",
        home / ".triton",
        home / ".nv",
        _compiler_cache(),
        *(Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)),
    ]
    for folder in folders:
        with suppress(OSError):  # the kernel can only allow a folder that exists
            folder.mkdir(parents=True, exist_ok=True)
    return folders
