"""`serve` and `submit`."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stabsearch.cli.sweeps import json_option, set_option
from stabsearch.core.errors import StabsearchError

if TYPE_CHECKING:
    from stabsearch.service.client import Client
    from stabsearch.service.models import Sweep

DEFAULT_PORT = 8765


def _count_option(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(name, type=click.IntRange(min=1), metavar="N", help=help)


@click.command()
@click.option(
    "--workload",
    "named",
    multiple=True,
    required=True,
    metavar="NAME=CONFIG",
    help="A workload that requests may run. Repeatable.",
)
@click.option(
    "--open",
    "opened",
    multiple=True,
    metavar="NAME=PARAM",
    help="Let requests give any number for this param of a workload. Repeatable.",
)
@click.option(
    "--data",
    default="stabsearch-data",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Where the queue and the sweeps are kept. [stabsearch-data]",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on. [127.0.0.1]")
@click.option(
    "--port",
    default=DEFAULT_PORT,
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"0 picks a free one. [{DEFAULT_PORT}]",
)
@_count_option("--parallel", "Sweeps that run at once. [as many as the GPUs take, or 1]")
@_count_option("--sweeps-per-gpu", "Let sweeps share a GPU. [1]")
@_count_option("--max-steps", "The most steps for a search, or a confirmation. [1000000]")
@_count_option("--max-cells", "The most cells in a space. [2000]")
@_count_option("--max-queue", "The most sweeps that may wait. [100]")
@_count_option("--max-connections", "The most open connections. [512]")
@_count_option("--max-streams", "The most open event streams. [200]")
@_count_option("--max-request-seconds", "The time in which a request must arrive. [10]")
def serve(
    named: Sequence[str],
    opened: Sequence[str],
    data: Path,
    host: str,
    port: int,
    parallel: int | None,
    sweeps_per_gpu: int | None,
    **most: int | None,
) -> None:
    """Queue a team's sweeps, and show them live in the browser.

    The token is read from STABSEARCH_TOKEN, or else generated and printed.
    """
    from stabsearch.executors.devices import visible_gpus
    from stabsearch.service.models import Limits
    from stabsearch.service.workloads import load_workloads

    limits = Limits(**{name.removeprefix("max_"): value for name, value in most.items() if value})
    gpus = visible_gpus()
    workloads = load_workloads(named, opened, limits, len(gpus))

    from stabsearch.service.server import run_server

    try:
        run_server(
            workloads,
            limits,
            data=data,
            host=host or "127.0.0.1",
            port=port,
            parallel=parallel,
            gpu_names=gpus,
            sweeps_per_gpu=sweeps_per_gpu or 1,
            say=click.echo,
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Unfinished sweeps carry on at the next start.") from None


@click.command()
@click.argument("workload")
@click.option("--check", is_flag=True, help="Judge the baseline, as `stabsearch check` does.")
@click.option("--rescue", is_flag=True, help="Cure its break, as `stabsearch rescue` does.")
@click.option(
    "--within",
    type=click.IntRange(min=1),
    metavar="N",
    help="With --rescue: the job broke within N steps of where the workload starts.",
)
@set_option(help="Override a key that the service allows, as in baseline.lr=3e-4. Repeatable.")
@click.option("--wait", is_flag=True, help="Wait, and exit as `run`, `check` or `rescue` would.")
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Wait, and save the reports and recommended.yaml here.",
)
@click.option("--name", default="", help="A label for the list of sweeps.")
@click.option("--key", help="An idempotency key: the same one again gives the same sweep.")
@click.option(
    "--url",
    envvar="STABSEARCH_URL",
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    metavar="URL",
    help=f"The service. [STABSEARCH_URL, or http://127.0.0.1:{DEFAULT_PORT}]",
)
@json_option
def submit(
    workload: str,
    check: bool,
    rescue: bool,
    within: int | None,
    assignments: Sequence[str],
    wait: bool,
    out: Path | None,
    name: str,
    key: str | None,
    url: str,
    as_json: bool,
) -> None:
    """Queue a sweep, a check or a rescue on the service.

    WORKLOAD is one of the service's names. The token is read from STABSEARCH_TOKEN.
    """
    from stabsearch.config.reading import parse_overrides
    from stabsearch.service import tokens
    from stabsearch.service.client import Client
    from stabsearch.store.folder import is_sweep

    client = Client(url, tokens.from_environment())
    request = {"workload": workload, "kind": _kind(check, rescue, within), "name": name}
    options = {"within": within} if within else {}
    if out and is_sweep(out):
        raise StabsearchError(f"{out} holds a sweep, and was left as it is. Choose another --out.")
    if out:
        out.mkdir(parents=True, exist_ok=True)
    sweep = client.submit({**request, **options, "set": parse_overrides(assignments)}, key)
    link = f"{client.url}/#/sweeps/{sweep.id}"
    click.echo(f"Submitted: {link}", err=True)
    if not (wait or out):
        click.echo(sweep.model_dump_json(indent=2) if as_json else sweep.id)
        return
    try:
        sweep = _wait(client, sweep)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The sweep goes on: {link}") from None
    if sweep.state == "cancelled":
        raise KeyboardInterrupt(f"The sweep was cancelled: {link}")
    if sweep.state == "failed":
        raise StabsearchError(click.unstyle(sweep.error or "The sweep failed."))
    report = client.fetch(sweep.id, "report")
    if out:
        _save(client, sweep, report, out)
    if as_json:
        click.echo(report.decode(), nl=False)
    else:
        click.echo(f"{client.fetch(sweep.id, 'answer').decode()}\nReport: {link}")
    sys.exit(sweep.exit_code)


def _kind(check: bool, rescue: bool, within: int | None) -> str:
    if check and rescue:
        raise StabsearchError("--check and --rescue ask different questions. Give one of them.")
    if within and not rescue:
        raise StabsearchError("--within is for a rescue. Add --rescue, or leave it out.")
    if rescue:
        return "rescue"
    return "check" if check else "run"


def _wait(client: "Client", sweep: "Sweep") -> "Sweep":
    from stabsearch.core.progress import Progress
    from stabsearch.report.progress_bar import progress_display

    with progress_display() as display:
        for latest in client.follow(sweep.id):
            if latest.progress:
                display(latest.progress)
            elif latest.position:
                display(
                    Progress(
                        stage=f"Number {latest.position} in the queue",
                        trials=0,
                        failures=0,
                        pruned=0,
                        steps=0,
                        total_steps=0,
                        seconds_left=None,
                    )
                )
    return latest


def _save(client: "Client", sweep: "Sweep", report: bytes, folder: Path) -> None:
    # An earlier recommendation must not outlive a sweep that has none.
    (folder / "recommended.yaml").unlink(missing_ok=True)
    (folder / "report.json").write_bytes(report)
    names = ["report.html", "trials.csv"]
    if json.loads(report)["recommended"]:
        names.append("recommended.yaml")
    for name in names:
        (folder / name).write_bytes(client.fetch(sweep.id, name))


COMMANDS: list[click.Command] = [serve, submit]
