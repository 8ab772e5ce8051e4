"""From what the user named (a config, `file.py:function` or a function) to a checked request."""

import hashlib
import inspect
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from stabsearch.config.command import checkpoint_warnings, command_of, scripts_in
from stabsearch.config.files import merged, read_config
from stabsearch.config.schema import Config, validate
from stabsearch.config.values import BARE_HALVES, listed
from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError

Target = str | os.PathLike[str] | Callable[..., Any] | None
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    # A short name for the default folder, and the workload as reports show it.
    name: str
    label: str
    factory: str | bytes | Command
    # Changes when the factory's source does, so that unlike trials are not pooled.
    fingerprint: str
    base_dir: Path
    notes: list[str]
    # Notes that must be seen before any trial runs.
    warnings: list[str]


def resolve(target: Target, overrides: Mapping[str, Any], base_dir: Path | None = None) -> Request:
    """With no `target`, `overrides` are the whole config."""
    given: Any = {}
    base_dir, source, name = base_dir or Path.cwd(), "config", None
    warnings: list[str] = []
    if target is not None and not callable(target):
        text = os.fspath(target)
        if text.lower().endswith(CONFIG_SUFFIXES) or not (":" in text or text.endswith(".py")):
            path = Path(text).expanduser()
            given, base_dir, source, name = (
                read_config(path),
                path.absolute().parent,
                text,
                path.stem,
            )
        else:
            given = {"workload": text}
    if not isinstance(given, Mapping):
        raise StabsearchError(f"{source} must hold keys, such as `workload: model.py:build`.")
    given = merged(given, overrides)
    config = validate(given, source)
    factory: str | bytes | Command
    if config.command and (config.workload or callable(target)):
        raise StabsearchError(f"{source}: give `workload` or `command`, not both.")
    if config.command:
        factory, label = command_of(config), shlex.join(config.command)
        scripts, warnings = scripts_in(factory, base_dir), checkpoint_warnings(factory, base_dir)
        code = b"".join([label.encode(), *(path.read_bytes() for path in scripts)])
        stem = scripts[0].stem if scripts else "command"
    elif callable(target):
        label = getattr(target, "__name__", "workload")
        factory, code, stem = _pickled(target), _source_of(target), label.strip("<>")
    elif config.workload is None:
        raise StabsearchError(f"{source}: `workload` is missing. Add `workload: model.py:build`.")
    else:
        label = config.workload
        factory, code, stem = _located(label, base_dir)
    return Request(
        config=config,
        name=name or stem,
        label=label,
        factory=factory,
        fingerprint=hashlib.sha256(code).hexdigest()[:16],
        base_dir=base_dir,
        notes=[*_precision_notes(given), *warnings],
        warnings=warnings,
    )


def _located(workload: str, base_dir: Path) -> tuple[str, bytes, str]:
    source, _, function = workload.rpartition(":")
    if not source or not function.isidentifier():
        example = f"{source or workload}:build"
        raise StabsearchError(f"workload '{workload}' must name a function, as in `{example}`.")
    if not source.endswith(".py"):
        path = base_dir.joinpath(*source.split(".")).with_suffix(".py")
        code = path.read_bytes() if path.is_file() else b""
        return workload, code + workload.encode(), source.rpartition(".")[2]
    path = base_dir / Path(source).expanduser()
    if not path.is_file():
        raise StabsearchError(f"workload '{workload}': there is no file {path}.")
    return f"{path}:{function}", path.read_bytes() + function.encode(), path.stem


def _pickled(factory: Callable[..., Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(factory))
    except Exception as error:
        raise StabsearchError(
            f"The factory cannot be sent to the workers: {error}. Open files, locks and "
            "connections inside it, or in a function marked @ss.cached."
        ) from None


def _source_of(factory: Callable[..., Any]) -> bytes:
    function = getattr(factory, "func", factory)  # a functools.partial
    try:
        return inspect.getsource(function).encode()
    except (OSError, TypeError):
        return bytes(function.__code__.co_code) if hasattr(function, "__code__") else b""


def _precision_notes(given: Mapping[str, Any]) -> list[str]:
    sections = [given.get(name) or {} for name in ("space", "baseline")]
    spellings = {str(each).lower() for part in sections for each in listed(part.get("precision"))}
    return [
        f"'{bare}' was read as {BARE_HALVES[bare]}. For half-precision weights write {bare}-true."
        for bare in ("fp16", "bf16")
        if bare in spellings
    ]
