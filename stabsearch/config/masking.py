"""Separate a config's secrets from it. Only the workers are given them."""

from collections.abc import Mapping, Sequence
from typing import Any

from stabsearch.config.placeholders import param_values
from stabsearch.config.plan import Plan
from stabsearch.config.schema import Config
from stabsearch.core.secrets import (
    MASK,
    is_secret,
    masked,
    masked_command,
    secrets_in,
    secrets_in_command,
    secrets_in_environment,
)
from stabsearch.core.settings import PARAM_PREFIX
from stabsearch.core.template import Template


def without_secrets(
    config: Config, templates: Sequence[Template]
) -> tuple[Config, list[str], dict[tuple[str, str], str]]:
    """The masked config, its secrets, and each masked param's value by its name and masked text."""
    secrets = _secrets(config.command or (), templates, param_values(config))
    known = [*secrets, *secrets_in_environment()]
    real_params: dict[tuple[str, str], str] = {}

    def shown(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = MASK if value in secrets else masked(value, known)
        if text != value and real_params.setdefault((name, text), value) != value:
            raise config.error(
                f"space.params.{name}",
                f"the values of {name} differ only in a secret, which is never stored. Give one.",
            )
        return text

    hidden = config.model_copy(deep=True)
    for name, values in hidden.space.params.items():
        values[:] = [shown(name, value) for value in values]
    own = hidden.baseline.params if hidden.baseline else {}
    own.update({name: shown(name, value) for name, value in own.items()})
    if config.command:
        hidden = hidden.model_copy(update={"command": masked_command(config.command, known)})
    return hidden, secrets, real_params


def secrets_of_plan(plan: Plan) -> list[str]:
    """Return the secrets that release 0.2 or earlier stored with a plan."""
    params = {
        name.removeprefix(PARAM_PREFIX): values
        for name, values in plan.axes.items()
        if name.startswith(PARAM_PREFIX)
    }
    return _secrets(plan.command or (), plan.templates, params)


def _secrets(
    argv: Sequence[str], templates: Sequence[Template], params: Mapping[str, list[Any]]
) -> list[str]:
    found = list(secrets_in_command(argv))
    for template in templates:
        found += secrets_in("".join(template.parts))
    for name, values in params.items():
        # A param with several values is a setting, whatever its name.
        if len(set(values)) == 1 and is_secret(name, values[0]):
            found.append(values[0])
        found += [each for value in values if isinstance(value, str) for each in secrets_in(value)]
    return found
