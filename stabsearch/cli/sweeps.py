"""`demo`, `run`, `check`, `rescue`, `plan`, `launch`, `report` and `diagnose`."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from stabsearch.core.summary import Summary

_SIZE = re.compile(r"\s*(space|job.steps|trial.steps|confirm|budget\.(steps|trials))", re.I)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document and nothing else."
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, help="Also print every fix, cause, interval and note."
)
set_option = partial(click.option, "--set", "assignments", multiple=True, metavar="KEY=VALUE")


def _sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    out = click.option(
        "--out", metavar="DIR", help="The sweep's folder; give it again to resume. [runs/NAME]"
    )
    overrides = set_option(help="Override a config key, as in budget.share=0.1. Repeatable.")
    return out(overrides(json_option(verbose_option(command))))


@click.command()
@_sweep_options
def demo(out: str | None, assignments: Sequence[str], as_json: bool, verbose: bool) -> None:
    """Sweep a small handwriting recogniser that needs a warmup.

    Its job has 100,000 steps, and the sweep a tenth of that. A --set of the space, a length, the
    confirmation or a count under budget applies to a job of 600 steps, which has no share.
    """
    folder = Path(__file__).parents[1] / "demo"
    config = folder / ("short" if any(map(_SIZE.match, assignments)) else "") / "demo.yaml"
    _sweep([str(config)], out, assignments, as_json, verbose, check=False)


@click.command()
@click.argument("words", metavar="TARGET | -- COMMAND...", nargs=-1, required=True)
@_sweep_options
def run(
    words: Sequence[str], out: str | None, assignments: Sequence[str], as_json: bool, verbose: bool
) -> None:
    """Map the stable region and recommend a setting.

    TARGET is a config file, or file.py:function. An unchanged script goes after --, as in
    `stabsearch run -- python train.py`.
    """
    _sweep(words, out, assignments, as_json, verbose, check=False)


@click.command()
@click.argument("words", metavar="TARGET | -- COMMAND...", nargs=-1, required=True)
@click.option("--lr", metavar="RATE", help="The peak learning rate.")
@click.option("--warmup-steps", "--warmup", metavar="N", help="The warmup's length.")
@click.option("--precision", metavar="NAME", help="fp32, bf16-mixed, fp16-mixed, ...")
@click.option("--batch-size", metavar="N", help="Samples per step.")
@click.option("--max-grad-norm", metavar="NORM", help="Clip gradients at this norm.")
@click.option("--warmup-start", metavar="SHARE", help="The share of the peak to warm up from.")
@_sweep_options
def check(
    words: Sequence[str],
    out: str | None,
    assignments: Sequence[str],
    as_json: bool,
    verbose: bool,
    **flags: str | None,
) -> None:
    """Judge one config, and find its smallest fixes.

    TARGET is a config file, or file.py:function. The flags override its baseline.
    """
    baseline = [f"baseline.{name}={value}" for name, value in flags.items() if value is not None]
    _sweep(words, out, [*assignments, *baseline], as_json, verbose, check=True)


@click.command()
@click.argument("words", metavar="TARGET | -- COMMAND...", nargs=-1, required=True)
@click.option(
    "--within",
    type=click.IntRange(min=1),
    metavar="N",
    help="The job broke within N steps of where the target starts. [before its end]",
)
@_sweep_options
def rescue(
    words: Sequence[str],
    within: int | None,
    out: str | None,
    assignments: Sequence[str],
    as_json: bool,
    verbose: bool,
) -> None:
    """Reproduce a break from a checkpoint, find its cause, and rank the cures that hold.

    Give the command that resumes the job, as in `stabsearch rescue --within 1500 -- python
    train.py --resume step40000.pt`, or a TARGET whose factory loads the checkpoint.
    """
    from stabsearch import driver

    target, config = _request(words, assignments)
    summary, folder = driver.rescue(target, out, config, within)
    _show(summary, folder, as_json, verbose)
    sys.exit(summary.exit_code)


@click.command()
@click.argument("words", metavar="TARGET | -- COMMAND...", nargs=-1, required=True)
@click.option("--check", "of_check", is_flag=True, help="Price a check of the baseline.")
@set_option(help="Override a config key, as in budget.share=0.1. Repeatable.")
@json_option
def plan(words: Sequence[str], of_check: bool, assignments: Sequence[str], as_json: bool) -> None:
    """Price a sweep: its stages, steps, time and share of the job.

    Only the preflight is run, and nothing is stored.
    """
    from stabsearch import driver
    from stabsearch.report.price import price_table

    price = driver.price(*_request(words, assignments), check=of_check)
    click.echo(price.model_dump_json(indent=2) if as_json else price_table(price))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_option
@verbose_option
def report(folder: Path, as_json: bool, verbose: bool) -> None:
    """Render a sweep's reports again, without training."""
    from stabsearch.driver import read_summary, write_reports

    summary = read_summary(folder)
    write_reports(summary, folder)
    _show(summary, folder, as_json, verbose)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--trial", type=int, metavar="N", help="A number in trials.csv. [the main failure]")
@click.option("--target", metavar="TARGET", help="The workload, if it is no longer where it was.")
@json_option
def diagnose(
    folder: Path, command: Sequence[str], trial: int | None, target: str | None, as_json: bool
) -> None:
    """Replay a failed trial and explain it. Give the COMMAND again if it held a secret."""
    from rich.console import Console

    from stabsearch import driver
    from stabsearch.report.diagnosis import diagnoses_as_json
    from stabsearch.report.terminal import render_diagnoses

    found = driver.diagnose(folder, trial, target, command)
    if as_json:
        click.echo(diagnoses_as_json(found))
    else:
        Console(soft_wrap=True).print(render_diagnoses(found))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--target", metavar="TARGET", help="The workload, if it is no longer where it was.")
def launch(folder: Path, command: Sequence[str], target: str | None) -> None:
    """Run the whole job that a sweep recommends, under the rewinding guard.

    After a rescue, or a check that was no go, it is the job with the first fix. Its output and its
    exit code pass through, and 86 means that it broke for good. Give the COMMAND again if it held
    a secret.
    """
    from stabsearch.launch import launch

    sys.exit(launch(folder, target, command))


def _sweep(
    words: Sequence[str],
    out: str | None,
    assignments: Sequence[str],
    as_json: bool,
    verbose: bool,
    *,
    check: bool,
) -> None:
    from stabsearch.driver import execute

    target, config = _request(words, assignments)
    summary, folder = execute(target, out, config, check=check)
    _show(summary, folder, as_json, verbose)
    sys.exit(summary.exit_code)


def _request(words: Sequence[str], assignments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    from stabsearch.config.reading import parse_overrides
    from stabsearch.config.target import CONFIG_SUFFIXES

    config = parse_overrides(assignments)
    if len(words) > 1 and words[0].lower().endswith(CONFIG_SUFFIXES):
        words, config = words[:1], config | {"command": list(words[1:])}
    elif len(words) > 1 or "{lr}" in words[0] or _is_a_command(words[0]):
        words, config = [], config | {"command": list(words) if words[1:] else words[0]}
    return words[0] if words else None, config


def _is_a_command(word: str) -> bool:
    """A single word after `--`, such as ./train.sh, that names neither a config nor a factory."""
    from stabsearch.config.target import CONFIG_SUFFIXES

    is_target = word.lower().endswith(CONFIG_SUFFIXES) or ".py:" in word
    return sys.argv[-2:] == ["--", word] and not is_target


def _show(summary: "Summary", folder: Path, as_json: bool, verbose: bool) -> None:
    from rich.console import Console

    from stabsearch.report.files import render_json
    from stabsearch.report.terminal import render_text

    if as_json:
        click.echo(render_json(summary), nl=False)
    else:
        console = Console(soft_wrap=True)
        width = console.width if console.is_terminal else sys.maxsize
        console.print(render_text(summary, folder, verbose=verbose, width=width))


COMMANDS = [demo, run, check, rescue, plan, launch, report, diagnose]
