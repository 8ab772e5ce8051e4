"""`compare`."""

import sys
from pathlib import Path

import click

from stabsearch.cli.sweeps import json_option


@click.command()
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Where to write the plot. [NEW/comparison.html]",
)
@json_option
def compare(old: Path, new: Path, out: Path | None, as_json: bool) -> None:
    """Say whether a limit or the best rate moved between two sweeps, beyond their noise.

    OLD and NEW are their folders. The exit code is 1 if a limit fell.
    """
    from rich.console import Console

    from stabsearch.driver import read_summary, write_plot
    from stabsearch.mapping import shifts
    from stabsearch.report.comparison import comparison_answer
    from stabsearch.report.page import render_comparison_page
    from stabsearch.report.terminal import render_answers

    found = shifts.compare(read_summary(old), read_summary(new), (str(old), str(new)))
    out = out or new / "comparison.html"
    write_plot(render_comparison_page(found), out)
    if as_json:
        click.echo(found.model_dump_json(indent=2))
    else:
        text = render_answers([comparison_answer(found)])
        Console(soft_wrap=True).print(text.append(f"Plot: {out}"))
    sys.exit(found.exit_code)
