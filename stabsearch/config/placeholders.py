"""Check a config's `command` against its space, before anything is run."""

from pathlib import Path
from typing import Any

from stabsearch.config.schema import Config
from stabsearch.config.templates import read_template
from stabsearch.config.values import shown
from stabsearch.core.axes import AXES
from stabsearch.core.command import BUILT_IN, Command
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.template import Template


def param_values(config: Config) -> dict[str, list[Any]]:
    """Return every value that the config gives each param, in its space or its baseline."""
    values = {name: list(listed) for name, listed in config.space.params.items()}
    if config.baseline:
        for name, value in config.baseline.params.items():
            values.setdefault(name, []).append(value)
    return values


def templates_of(config: Config, base_dir: Path) -> tuple[Template, ...]:
    names = [*BUILT_IN, config.scale.param] if config.scale else BUILT_IN
    values = {name: list[Any]() for name in names} | param_values(config)
    for name in config.templates:
        if name in values or not name.isidentifier():
            raise StabsearchError(
                f"templates: {shown(name)} cannot name a template. Use a word that is no other "
                "placeholder's, such as `config`."
            )
    values |= {name: [] for name in config.templates}
    return tuple(
        read_template(name, base_dir / Path(path).expanduser(), values)
        for name, path in config.templates.items()
    )


def command_of(config: Config, templates: tuple[Template, ...]) -> Command:
    assert config.command
    command = Command(
        argv=tuple(config.command), loss_pattern=config.loss_pattern, templates=templates
    )
    if unused := config.templates.keys() - command.placeholders:
        name = min(unused)
        raise StabsearchError(
            f"The command has no {{{name}}}, so the script would never see that template. Put it "
            "where the file's path belongs."
        )
    space = config.space
    baseline = config.baseline
    sizes = {config.scale.param: config.scale.sizes} if config.scale else {}
    params = [*param_values(config), *sizes, *config.templates]
    if unknown := command.placeholders - {*BUILT_IN, *params}:
        name = min(unknown)
        raise StabsearchError(
            f"command: {{{name}}} is not a placeholder. Give it values under space.params, or "
            f"correct it. {suggest(name, [*BUILT_IN, *params])}"
        )
    for name, listed in space.params.items():
        if baseline and name not in baseline.params and len(listed) > 1:
            raise StabsearchError(f"baseline.params.{name} is missing, and the command needs it.")
    axes = {name: getattr(space, name) or [] for name in AXES} | space.params | sizes
    if command.is_attached:
        del axes["warmup_steps"]
    for name, values in axes.items():
        if len(values) > 1 and name not in command.placeholders:
            example = f"{name}: {{{name}}}` in a template, `" if templates else ""
            raise StabsearchError(
                f"The command has no {{{name}}}, so sweeping it would give a false map. Pass it to "
                f"the script, as in `{example}--{name} {{{name}}}`, or list one value."
            )
    if space.warmup_start or (baseline and baseline.warmup_start):
        raise StabsearchError(
            "warmup_start cannot be applied to a script. Pass it as a param of your own."
        )
    if not command.is_attached and (space.max_grad_norm or (baseline and baseline.max_grad_norm)):
        raise StabsearchError(
            "max_grad_norm cannot be applied to a script that is passed {lr}. Leave {lr} out, so "
            "that the script is attached to, or pass the norm as a param of your own."
        )
    return command


def scripts_in(command: Command, base_dir: Path) -> list[Path]:
    paths = [base_dir / word for word in command.argv if word.endswith((".py", ".sh"))]
    return [path for path in paths if path.is_file()]
