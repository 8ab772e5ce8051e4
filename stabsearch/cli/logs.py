"""`inspect` and `watch`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stabsearch.cli.sweeps import json_option
from stabsearch.core.secrets import masked_fields

if TYPE_CHECKING:
    from stabsearch.logs.health import LogJudge

_ABORT_ON = {
    "nan-loss": "Whether a NaN loss is a failure.",
    "inf-loss": "Whether an infinite loss is a failure.",
    "divergence": "Whether a finite loss that rises and stays up is a failure.",
}


def _judging_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in reversed(_ABORT_ON.items()):
        flag = f"--abort-on-{name}/--no-abort-on-{name}"
        command = click.option(flag, default=True, help=f"{text} [yes]")(command)
    sweep = click.option("--sweep", metavar="DIR", help="Take thresholds from a finished sweep.")
    pattern = click.option(
        "--pattern",
        metavar="REGEX",
        help="For an unknown form: named groups loss, and maybe step, lr, grad_norm and val_loss.",
    )
    return pattern(sweep(command))


def _judge(sweep: str | None, flags: dict[str, bool]) -> "LogJudge":
    from stabsearch.logs.health import LogJudge
    from stabsearch.store.expectation import read_expectation

    return LogJudge(read_expectation(sweep) if sweep else None, **flags)


@click.command()
@click.argument("log", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "--plot", metavar="FILE", type=click.Path(path_type=Path), help="Draw it: .png, .svg or .pdf."
)
@_judging_options
@json_option
def inspect(
    log: Path,
    plot: Path | None,
    pattern: str | None,
    sweep: str | None,
    as_json: bool,
    **flags: bool,
) -> None:
    """Find the first bad step in a training log.

    LOG is text, JSON Lines, CSV or trainer_state.json, gzipped or not, or TensorBoard's event
    files; - is standard input. Each run in it is judged. Exits with 0 if all are healthy or have
    only warnings, 1 if any is broken, and 2 if it holds no loss.
    """
    from stabsearch.logs import display
    from stabsearch.logs.inspection import inspect_log

    if plot:
        display.check_plot_path(plot)
    found = inspect_log(log, _judge(sweep, flags), pattern)
    if plot:
        display.plot(found, plot)
    if as_json:
        click.echo(json.dumps(masked_fields(found.to_json()), indent=2))
    else:
        click.echo(display.describe(found))
    sys.exit(1 if found.alarm else 0)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--grace",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=15,
    help="How long a broken job has between SIGTERM and SIGKILL. [15]",
)
@click.option(
    "--tensorboard",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    help="Read the losses from the event files that the job writes there.",
)
@click.option(
    "--rewind", is_flag=True, help="Attach to a PyTorch job, and rewind it when it breaks."
)
@_judging_options
def watch(
    command: tuple[str, ...],
    rewind: bool,
    grace: float,
    tensorboard: Path | None,
    pattern: str | None,
    sweep: str | None,
    **flags: bool,
) -> None:
    """Run a job, and stop it when it breaks: watch -- python train.py

    Output, signals and the exit code pass through. Exits with 86 if the job is found broken.
    """
    from stabsearch.logs.runs import Runs
    from stabsearch.logs.stream import LogStream
    from stabsearch.logs.watch import watch_job

    stream = LogStream(pattern, by_run=True)
    judge = _judge(sweep, flags)
    if not rewind:
        sys.exit(watch_job(command, stream, Runs(judge), grace, tensorboard))
    from stabsearch.core.attachment import Steering
    from stabsearch.guard.command import run_guarded

    options = flags | {"sweep": sweep and str(Path(sweep).absolute())}
    code = run_guarded(
        command,
        Steering(),
        stream=stream,
        judge=judge,
        grace=grace,
        guard_options=options,
        tensorboard=tensorboard,
    )
    sys.exit(code)


COMMANDS: list[click.Command] = [inspect, watch]
