"""From what the user named (a config, `file.py:function` or a function) to a checked request."""

import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from stabsearch.config.defaults import make_plan
from stabsearch.config.keys import Origin, folded, merged
from stabsearch.config.masking import without_secrets
from stabsearch.config.own_settings import PROVISIONAL
from stabsearch.config.placeholders import command_of, scripts_in, templates_of
from stabsearch.config.plan import Plan
from stabsearch.config.reading import read_config
from stabsearch.config.rescue import as_rescue, check_rescue
from stabsearch.config.schema import Config, validate
from stabsearch.config.script_warmup import stated_warmup
from stabsearch.config.sizes import check_size
from stabsearch.config.values import BARE_HALVES, listed
from stabsearch.core.attachment import Declared, Survey
from stabsearch.core.command import Command
from stabsearch.core.errors import SettingsError, StabsearchError
from stabsearch.core.secrets import MASK, masked_fields
from stabsearch.core.template import Template

Target = str | os.PathLike[str] | Callable[..., Any] | None
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_NOT_MEANT_AS_TEXT = re.compile(r"true|false|-?(0|[1-9]\d*+)(\.\d++)?(e[-+]?\d++)?", re.I)
_ADAPTER = re.compile(rb"from_(trainer|lightning)")
_MASKED_NOTE = f"Secrets are not stored. To launch, put yours back in place of {MASK}."


@dataclass(frozen=True, kw_only=True)
class Request:
    """Only `factory`, `secrets` and `secret_params` hold a secret. Elsewhere it is masked."""

    config: Config
    templates: tuple[Template, ...]
    secrets: tuple[str, ...]
    secret_params: dict[tuple[str, str], str]
    # The config's file, from which its secrets can be read again.
    file: Path | None
    # A short name for the default folder, and the workload as reports show it.
    name: str
    label: str
    factory: str | bytes | Command
    # Changes when the factory's source does, so that unlike trials are not pooled.
    fingerprint: str
    # That of a script with its secrets, as release 0.2 and earlier stored it.
    unmasked_fingerprint: str
    base_dir: Path
    notes: list[str]
    names_an_adapter: bool = False
    # Whether the job is to be rescued, and the steps within which it broke, if they are known.
    is_rescue: bool = False
    within: int | None = None

    def plan(
        self, *, check: bool, own: Survey | None = None, declared: Declared | None = None
    ) -> Plan:
        command = self.factory if isinstance(self.factory, Command) else None
        if self.is_rescue:
            check_rescue(self.config, self.within, command, own=own, declared=declared)
        plan = make_plan(
            self.config,
            self.label,
            check=check,
            templates=self.templates,
            own=own,
            declared=declared,
        )
        if self.is_rescue:
            return as_rescue(plan, self.within)
        if plan.share and command and not command.is_attached:
            return replace(plan, stated_warmup=stated_warmup(command))
        return plan

    def first_plan(self, *, check: bool) -> Plan:
        """What the config lacks may yet come from a Trainer, if the factory seems to give one."""
        try:
            return self.plan(check=check)
        except SettingsError:
            if not self.names_an_adapter:
                raise
            return self.plan(check=check, declared=PROVISIONAL)


def resolve(target: Target, overrides: Mapping[str, Any], base_dir: Path | None = None) -> Request:
    """With no `target`, `overrides` are the whole config."""
    given: Any = {}
    base_dir = base_dir or Path.cwd()
    origin = Origin()
    name = None
    file = None
    if target is not None and not callable(target):
        text = os.fspath(target)
        if text.lower().endswith(CONFIG_SUFFIXES) or not (
            ":" in text or text.lower().endswith(".py")
        ):
            path = Path(text).expanduser()
            given, origin = read_config(path, text)
            file = path.absolute()
            base_dir = file.parent
            name = path.stem
        else:
            given = {"workload": text}
    if not isinstance(given, Mapping):
        raise StabsearchError(f"{origin.name} must hold keys, such as `workload: model.py:build`.")
    try:
        check_size(overrides)
        overrides = folded(overrides)
    except ValueError as error:
        raise StabsearchError(f"The config cannot be used: {error}.") from None
    given = merged(given, overrides)
    config = validate(given, replace(origin, overrides=overrides))
    factory: str | bytes | Command
    if config.command and (config.workload or callable(target)):
        raise config.error("command", "give `workload` or `command`, not both.")
    if config.templates and not config.command:
        raise config.error("templates", "templates are for a `command`. Add one, or remove them.")
    with _blaming(config, "templates"):
        templates = templates_of(config, base_dir)
    shown, secrets, secret_params = without_secrets(config, templates)
    shown_templates = masked_fields(templates, secrets)
    unmasked_code = None
    if shown.command:
        with _blaming(config, "command"):
            factory = command_of(config, templates)
        label = shlex.join(shown.command)
        scripts = scripts_in(factory, base_dir)
        code = _script_code(shown.command, shown_templates, scripts)
        unmasked_code = _script_code(factory.argv, templates, scripts)
        stem = scripts[0].stem if scripts else "command"
    elif callable(target):
        label = getattr(target, "__name__", "workload")
        factory = _pickled(target)
        code = _source_of(target)
        stem = label.strip("<>")
    elif config.workload is None:
        raise config.error("workload", "`workload` is missing. Add `workload: model.py:build`.")
    else:
        label = config.workload
        with _blaming(config, "workload"):
            factory, code, stem = _located(label, base_dir)
    return Request(
        config=shown,
        templates=shown_templates,
        secrets=tuple(secrets),
        secret_params=secret_params,
        file=file,
        name=name or stem,
        label=label,
        factory=factory,
        fingerprint=hashlib.sha256(code).hexdigest()[:16],
        unmasked_fingerprint=hashlib.sha256(unmasked_code or code).hexdigest()[:16],
        base_dir=base_dir,
        names_an_adapter=not shown.command and bool(_ADAPTER.search(code)),
        notes=[*_precision_notes(given), *_text_notes(shown), *([_MASKED_NOTE] if secrets else [])],
    )


def _script_code(argv: Sequence[str], templates: Sequence[Template], scripts: list[Path]) -> bytes:
    text = "".join([shlex.join(argv), *(part for each in templates for part in each.parts)])
    return b"".join([text.encode(), *(path.read_bytes() for path in scripts)])


@contextmanager
def _blaming(config: Config, key: str) -> Iterator[None]:
    try:
        yield
    except StabsearchError as error:
        raise config.error(key, str(error)) from None


def _located(workload: str, base_dir: Path) -> tuple[str, bytes, str]:
    source, _, function = workload.rpartition(":")
    if not source or not function.isidentifier():
        example = f"{source or workload}:build"
        raise StabsearchError(f"workload '{workload}' must name a function, as in `{example}`.")
    if source.endswith((".PY", ".Py")):
        raise StabsearchError(
            f"workload '{workload}': Python loads only files named .py. Rename it."
        )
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


def _text_notes(config: Config) -> list[str]:
    """Quotes turn a param into text, and the text "false" is true to Python."""
    own = config.baseline.params.items() if config.baseline else ()
    params = [*config.space.params.items(), *((name, [value]) for name, value in own)]
    quoted = {
        name: value
        for name, values in params
        for value in values
        if isinstance(value, str) and _NOT_MEANT_AS_TEXT.fullmatch(value)
    }
    return [
        f"params.{name}: '{value}' is passed as text. Remove the quotes if that is not meant."
        for name, value in quoted.items()
        if not config.command  # a script gets text either way
    ]


def _precision_notes(given: Mapping[str, Any]) -> list[str]:
    sections = [given.get(name) or {} for name in ("space", "baseline")]
    precisions = [each for part in sections for each in listed(part.get("precision"))]
    spellings = {str(each).strip().lower() for each in precisions}
    return [
        f"'{bare}' was read as {BARE_HALVES[bare]}. For half-precision weights write {bare}-true."
        for bare in ("fp16", "bf16")
        if bare in spellings
    ]
