"""`init`."""

import shlex
from pathlib import Path

import click

from stabsearch.core.errors import StabsearchError

_STARTER = Path(__file__).with_name("starter")


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write a starter factory and config that run as they are."""
    names = ("workload.py", "stabsearch.yaml")
    for name in names:
        if (folder / name).exists():
            raise StabsearchError(
                f"{folder / name} exists, and was left as it is. Name another folder: "
                "`stabsearch init DIR`."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes((_STARTER / name).read_bytes())
    click.echo(f"Wrote {folder / names[0]} and {folder / names[1]}. Put your model in the first.")
    click.echo(f"Next: stabsearch run {shlex.quote(str(folder / names[1]))}")
