"""Write the lists of docs/reference.md from the code: python docs/generate.py

A field is described by the string that follows it in its class.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import stabsearch as ss
from stabsearch.cli.main import commands
from stabsearch.config import schema
from stabsearch.core import summary
from stabsearch.service.routes import router

PAGE = Path(__file__).with_name("reference.md")
_SECTIONS = {
    "space": schema.Space,
    "scale": schema.Scale,
    "budget": schema.Budget,
    "confirm": schema.Confirm,
    "scan": schema.Scan,
    "ray": schema.Ray,
}
# Each part of report.json, and the class whose fields are listed elsewhere.
_REPORT = {
    "At the top": (summary.Summary, BaseModel),
    "`confirmation`, and the counts in `attempts`, `baseline` and a fix": (
        summary.Tally,
        BaseModel,
    ),
    "`forecast`": (summary.Forecast, BaseModel),
    "`forecast.scale`": (summary.ScaleForecast, BaseModel),
    "A `horizon`": (summary.Horizon, BaseModel),
    "`baseline`": (summary.BaselineVerdict, summary.Tally),
    "Each of its `fixes`": (summary.Fix, summary.Tally),
    "Each of `diagnoses`": (summary.Diagnosis, BaseModel),
    "Each of `choices`": (summary.Choice, BaseModel),
    "Each cell of `region`": (summary.RegionEntry, BaseModel),
    "`cost`": (summary.Cost, BaseModel),
}


def described(kind: type) -> dict[str, str]:
    found = {}
    for each in kind.__mro__:
        if each.__module__.startswith("stabsearch."):
            body = ast.parse(inspect.getsource(each)).body[0].body
            for field, text in pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                    found[field.target.id] = " ".join(text.value.value.split())
    return found


def table(head: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| {name} | {text.removesuffix('.')} |" for name, text in rows]
    return "\n".join([f"| {head} | Meaning |", "| --- | --- |", *lines])


def opening(thing: Any) -> str:
    """The first paragraph of its docstring."""
    text = thing if isinstance(thing, str) else inspect.getdoc(thing)
    return " ".join(text.partition("\n\n")[0].split())


def command_list() -> str:
    rows = ((f"`{name}`", opening(command.help)) for name, command in commands.commands.items())
    return table("Command", rows)


def config_keys() -> Iterator[tuple[str, str]]:
    for key in schema.Config.model_fields:
        if section := _SECTIONS.get(key):
            yield from (
                (f"`{key}.{name}`", described(section)[name]) for name in section.model_fields
            )
        else:
            yield f"`{key}`", described(schema.Config)[key]


def python_names() -> str:
    return table("Name", ((f"`ss.{name}`", opening(getattr(ss, name))) for name in ss.__all__))


def guard_arguments() -> str:
    text = inspect.getdoc(ss.Guard).partition("Args:\n")[2]
    entries = re.findall(r"(?ms)^    (\w+): (.*?)(?=^    \w+: |\Z)", text)
    return table("Argument", ((f"`{name}`", opening(words)) for name, words in entries))


def factory_types() -> str:
    names = ", ".join(f"`{field.name}`" for field in fields(ss.TrialContext))
    rows = (
        (f"`{field.name}`", described(ss.Workload)[field.name]) for field in fields(ss.Workload)
    )
    return f"`trial` has {names}.\n\n" + table("Field of `Workload`", rows)


def report_part(title: str, model: type[BaseModel], base: type[BaseModel]) -> str:
    """Fields whose names say it all share one row."""
    texts = described(model)
    names = [
        name
        for name, field in model.model_fields.items()
        if not field.exclude and name not in base.model_fields
    ]
    rows = [(f"`{name}`", texts[name]) for name in names if name in texts]
    plain = [name for name in names if name not in texts and not name.endswith(("_low", "_high"))]
    return table(title, [*rows, ("Also", ", ".join(f"`{name}`" for name in plain))])


def route_list() -> str:
    rows = [
        (f"`{min(route.methods)} {route.path}`", opening(route.description or route.name))
        for route in router.routes
    ]
    return table("Route", [("`GET /health`", "Whether the queue advances"), *rows])


LISTS: dict[str, Callable[[], str]] = {
    "commands": command_list,
    "config": lambda: table("Key", config_keys()),
    "python": python_names,
    "guard": guard_arguments,
    "factory": factory_types,
    "report": lambda: "\n\n".join(report_part(title, *kinds) for title, kinds in _REPORT.items()),
    "routes": route_list,
}


def generated(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{LISTS[match[1]]()}\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", filled, page)


if __name__ == "__main__":
    PAGE.write_text(generated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
