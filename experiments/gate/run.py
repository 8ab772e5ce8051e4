"""The gate: score a commit's sweeps on live jobs and on recordings, beside a ladder of rates.

    python experiments/gate/run.py live --jobs 'lora_*' post_norm
    python experiments/gate/run.py --held-out --tables DIR --seeds 2
    python experiments/gate/run.py --commit ac22907 --set budget.share=0.1

It prints the tables, and writes a row for each sweep to results/KIND-NAME.csv.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import live
import recorded
import recordings
import torch
from jobs import JOBS
from scores import print_summary, table_of
from sweeper import Sweep, sweeper

RESULTS = Path(__file__).with_name("results")
FIRST_SEED = 100


class Case(NamedTuple):
    name: str
    config: dict
    score: Callable[[dict, Sweep, Path], dict]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("kind", nargs="?", choices=["live", "recorded"], help="default: both, given --tables")
    add("--commit", metavar="REV", help="default: the working tree")
    add("--jobs", nargs="+", metavar="PATTERN", help="names of jobs, or sources of recordings")
    add("--seeds", type=int, default=1, metavar="N", help="for each live job")
    add("--tables", type=Path, metavar="DIR", help="the recordings: see recordings.py")
    add("--held-out", action="store_true", help="add the live jobs that are kept out of tuning")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of the config")
    add("--launch", action="store_true", help="also train each live pick for the whole job")
    add("--name", help="of the results; default: the commit, or working-tree")
    add("--keep", type=Path, metavar="DIR", help="keep the sweeps' folders in a new one under DIR")
    arguments = parser.parse_args()
    if arguments.kind == "recorded" and not arguments.tables:
        parser.error("recorded jobs need --tables")
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if not all("=" in setting for setting in arguments.set):
        parser.error("--set takes KEY=VALUE")
    return arguments


def with_settings(config: dict, settings: list[str]) -> dict:
    config = json.loads(json.dumps(config))
    for setting in settings:
        path, value = setting.split("=", 1)
        with suppress(json.JSONDecodeError):
            value = json.loads(value)
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return config


def matches(patterns: list[str], *names: str) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in patterns)


def live_cases(arguments: argparse.Namespace) -> list[Case]:
    return [
        Case(name, live.config_of(name), partial(live.score, name, launches=arguments.launch))
        for name, job in JOBS.items()
        if matches(arguments.jobs or ["*"], name) and (arguments.held_out or not job.held_out)
    ]


def recorded_cases(arguments: argparse.Namespace) -> list[Case]:
    chosen = [
        each
        for each in recordings.load(arguments.tables)
        if each.name in (arguments.jobs or [])
        or (
            recorded.is_scored_by_default(each)
            and matches(arguments.jobs or ["*"], each.name, each.source)
        )
    ]
    return [
        Case(each.name, recorded.config_of(each), partial(recorded.score, each)) for each in chosen
    ]


def score_all(kind: str, cases: list[Case], arguments: argparse.Namespace, folder: Path) -> None:
    name = (arguments.name or arguments.commit or "working-tree").replace("/", "-")
    # A recording plays the same run on every seed.
    seeds = range(FIRST_SEED, FIRST_SEED + (arguments.seeds if kind == "live" else 1))
    rows = []
    with sweeper(arguments.commit) as sweep:
        for seed in seeds:
            for case in cases:
                config = with_settings(case.config | {"seed": seed, "workers": 1}, arguments.set)
                row = case.score(config, sweep, folder / f"{case.name}-{seed}")
                rows.append({"job": case.name, "seed": seed} | row)
                table = table_of(rows)
                table.to_csv(RESULTS / f"{kind}-{name}.csv", index=False, float_format="%.5g")
                lost = f", lost {row['lost']:.2f}%" if "lost" in row else ""
                print(f"{case.name}, seed {seed}: {row['status']}{lost}", flush=True)
    print()
    print_summary(table)


def main() -> None:
    arguments = parse_arguments()
    cases = {}
    if arguments.kind != "recorded":
        cases["live"] = live_cases(arguments)
    if arguments.kind != "live" and arguments.tables:
        cases["recorded"] = recorded_cases(arguments)
    if not any(cases.values()):
        raise SystemExit("No job matches. Held-out jobs need --held-out, and recordings --tables.")
    RESULTS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.keep:
            # A folder that already held a sweep would resume it.
            arguments.keep.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="gate-", dir=arguments.keep.resolve())
            print(f"The sweeps' folders are in {folder}")
        for kind, chosen in cases.items():
            if chosen:
                score_all(kind, chosen, arguments, Path(folder))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    main()
