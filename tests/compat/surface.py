"""Every public name, as lines of text: a release keeps all the lines of the releases before it."""

import dataclasses
import inspect

import stabsearch as ss
from stabsearch.cli.main import commands
from stabsearch.config.schema import Config


def public_surface(openapi):
    lines = [f"ss.{name}" for name in ss.__all__]
    functions = {name: getattr(ss, name) for name in ss.__all__}
    functions |= {f"Guard.{n}": getattr(ss.Guard, n) for n in dir(ss.Guard) if n[0] != "_"}
    for name, function in functions.items():
        if callable(function) and name not in ("Result", "StabsearchError", "TrainingBroke"):
            for place, each in enumerate(inspect.signature(function).parameters.values()):
                position = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
                lines.append(f"ss.{name}({each.name}) {position}")
    lines += [f"trial.{field.name}" for field in dataclasses.fields(ss.TrialContext)]
    for name, command in commands.commands.items():
        flags = [flag for each in command.params for flag in each.opts + each.secondary_opts]
        lines += [f"stabsearch {name} {flag}" for flag in flags if flag.startswith("-")]
        lines.append(f"stabsearch {name}")
    schema = Config.model_json_schema()
    for section, fields in {"Config": schema, **schema["$defs"]}.items():
        lines += [f"config {section.lower()}.{key}" for key in fields["properties"]]
    lines += [
        f"{verb.upper()} {path}" for path, verbs in openapi["paths"].items() for verb in verbs
    ]
    lines += [
        f"{verb.upper()} {path} {parameter['name']}"
        for path, verbs in openapi["paths"].items()
        for verb, operation in verbs.items()
        for parameter in operation.get("parameters", [])
    ]
    return sorted(set(lines))
