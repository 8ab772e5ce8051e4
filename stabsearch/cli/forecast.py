"""`forecast`."""

from collections.abc import Sequence
from pathlib import Path

import click

from stabsearch.cli.sweeps import json_option
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.finished_run import COORDINATES


@click.command()
@click.argument("table", metavar="RUNS.csv", type=click.Path(path_type=Path))
@click.option("--at", multiple=True, metavar="NAME=N", help="The job's size, steps or batch_size.")
@click.option(
    "--column", multiple=True, metavar="NAME=YOURS", help="Your name for a column: size=d_model."
)
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Write the plot there, as a web page.",
)
@json_option
def forecast(
    table: Path, at: Sequence[str], column: Sequence[str], out: Path | None, as_json: bool
) -> None:
    """Forecast a job's best rate and limit from a table of finished runs.

    The table has the columns lr and loss, and any of size, steps, batch_size and status.
    """
    from stabsearch.logs.run_table import COLUMNS, read_number, read_runs
    from stabsearch.mapping.table import forecast_from
    from stabsearch.report.forecast import table_answer
    from stabsearch.report.terminal import render_answers

    renamed = _pairs("--column", column, COLUMNS)
    ours = {theirs.lower(): name for name, theirs in renamed.items() if name in COORDINATES}
    given = _pairs("--at", at, [*COORDINATES, *ours])
    texts = {ours.get(name, name): text for name, text in given.items()}
    try:
        job = {name: read_number(name, text) for name, text in texts.items()}
    except ValueError as error:
        raise StabsearchError(f"--at: {error}.") from None
    runs, warnings = read_runs(table, renamed)
    found = forecast_from(runs, job)
    found.warnings += warnings
    if out:
        from stabsearch.driver import write_plot
        from stabsearch.report.page import render_forecast_page

        write_plot(render_forecast_page(found), out)
    if as_json:
        click.echo(found.model_dump_json(indent=2))
    else:
        click.echo(render_answers([table_answer(found)]).plain.rstrip())


def _pairs(flag: str, assignments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        name = name.lower().replace("batch-", "batch_")
        if name not in names or not value:
            raise StabsearchError(f"{flag} {assignment}: write NAME=VALUE. {suggest(name, names)}")
        pairs[name] = value
    return pairs
