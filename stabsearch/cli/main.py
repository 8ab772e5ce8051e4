"""The `stabsearch` command. Heavy imports wait inside the commands, so `--help` is quick."""

import json
import os
import signal
import sys
import threading
import traceback
from types import FrameType

import click

import stabsearch
from stabsearch.cli import compare, forecast, init, logs, service, sweeps
from stabsearch.core.errors import StabsearchError, UnlikeTrials
from stabsearch.core.secrets import masked, secrets_in_command, secrets_in_environment

BAD_INPUT, INTERRUPTED = 2, 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            _fail(f"Interrupted. {interrupt}".strip(), INTERRUPTED, prefix="")
        except UnlikeTrials as error:
            _fail(str(error), BAD_INPUT, change=error.change)
        except StabsearchError as error:
            _fail(str(error), BAD_INPUT)
        except OSError as error:
            _fail(f"{error.filename or 'a file'}: {error.strerror or error}.", BAD_INPUT)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:
            # Exit code 1 would read as "no-go" to a launch script.
            _fail(f"this is a bug in stabsearch.\n{traceback.format_exc()}", BAD_INPUT)


def _fail(message: str, code: int, prefix: str = "Error: ", **details: str) -> None:
    secrets = [*secrets_in_command(sys.argv), *secrets_in_environment()]
    message = masked(message, secrets)
    if "--json" in sys.argv:
        shown = {name: masked(text, secrets) for name, text in details.items()}
        click.echo(json.dumps({"error": message} | shown))
    click.echo(prefix + message, err=True)
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(stabsearch.__version__)
def commands() -> None:
    """Find the training settings that stay stable, before the long job starts.

    \b
    Exit codes: 0 recommended or go; 1 no stable setting, no-go or a limit fell;
    2 bad input or an error; 3 inconclusive or marginal; 130 interrupted.
    """


_SINGLE = init.init, forecast.forecast, compare.compare
for command in (*_SINGLE, *sweeps.COMMANDS, *logs.COMMANDS, *service.COMMANDS):
    commands.add_command(command)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an interrupt that lands in a finaliser, as it may during an import."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(lost)


def main() -> None:
    sys.unraisablehook = _interrupt_again
    signal.signal(signal.SIGTERM, _interrupt)
    commands(prog_name="stabsearch")
