"""`demo`, `run`, `check` and `report`."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from stabsearch.core.summary import Summary

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document and nothing else."
)


def _sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    out = click.option(
        "--out", metavar="DIR", help="The sweep's folder; give it again to resume. [runs/NAME]"
    )
    overrides = click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a config key, as in budget.steps=2000. Repeatable.",
    )
    return out(overrides(json_option(command)))


@click.command()
@_sweep_options
def demo(out: str | None, assignments: Sequence[str], as_json: bool) -> None:
    """Sweep a small handwriting recogniser that needs a warmup."""
    _sweep(Path(__file__).parents[1] / "demo" / "demo.yaml", out, assignments, as_json, check=False)


@click.command()
@click.argument("target")
@_sweep_options
def run(target: str, out: str | None, assignments: Sequence[str], as_json: bool) -> None:
    """Map the stable region and recommend a setting.

    TARGET is a config file, or file.py:function.
    """
    _sweep(target, out, assignments, as_json, check=False)


@click.command()
@click.argument("target")
@click.option("--lr", metavar="RATE", help="The peak learning rate.")
@click.option("--warmup-steps", "--warmup", metavar="N", help="The warmup's length.")
@click.option("--precision", metavar="NAME", help="fp32, bf16-mixed, fp16-mixed, ...")
@click.option("--batch-size", metavar="N", help="Samples per step.")
@click.option("--max-grad-norm", metavar="NORM", help="Clip gradients at this norm.")
@click.option("--warmup-start", metavar="SHARE", help="The share of the peak to warm up from.")
@_sweep_options
def check(
    target: str, out: str | None, assignments: Sequence[str], as_json: bool, **flags: str | None
) -> None:
    """Judge one config, and find its smallest fixes.

    TARGET is a config file, or file.py:function. The flags override its baseline.
    """
    baseline = [f"baseline.{name}={value}" for name, value in flags.items() if value is not None]
    _sweep(target, out, [*assignments, *baseline], as_json, check=True)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_option
def report(folder: Path, as_json: bool) -> None:
    """Render a sweep's reports again, without training."""
    from stabsearch.driver import read_summary, write_reports

    summary = read_summary(folder)
    write_reports(summary, folder)
    _show(summary, folder, as_json)


def _sweep(
    target: Any, out: str | None, assignments: Sequence[str], as_json: bool, *, check: bool
) -> None:
    from stabsearch.config.files import parse_overrides
    from stabsearch.driver import execute

    summary, folder = execute(target, out, parse_overrides(assignments), check=check)
    _show(summary, folder, as_json)
    sys.exit(summary.exit_code)


def _show(summary: "Summary", folder: Path, as_json: bool) -> None:
    from rich.console import Console

    from stabsearch.report.files import render_json
    from stabsearch.report.terminal import render_text

    if as_json:
        click.echo(render_json(summary), nl=False)
    else:
        Console(soft_wrap=True).print(render_text(summary, folder))


COMMANDS = [demo, run, check, report]
