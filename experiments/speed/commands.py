"""Time each command on a job and on one ten times as long: python experiments/speed/commands.py

It prints the CPU seconds of all the processes, and the peak memory of the largest. The functions of
the Python API run the same code. Other scripts time `rescue`, `serve`, `inspect` and studies.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

STABSEARCH = [sys.executable, "-m", "stabsearch"]
SCRIPT = Path(__file__).parents[1] / "scripts" / "train.py"
JOB_STEPS = (2_000, 20_000)


def cost_of(command: list[str], folder: Path) -> str:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} ended with {os.waitstatus_to_exitcode(status)}.")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def write_table(path: Path, rows: int) -> None:
    noise = random.Random(0)
    with path.open("w") as table:
        table.write("lr,steps,loss\n")
        for _ in range(rows):
            octaves = noise.randint(-4, 4)
            steps = noise.choice([1000, 3000, 9000])
            table.write(f"{1e-3 * 2**octaves},{steps},{2 + 0.02 * octaves**2 + 9 / steps**0.5}\n")


def commands(steps: int) -> dict[str, list[str]]:
    length = ["--set", f"job_steps={steps}", "--set", "workers=1"]
    own = ["--lr", "0.01", "--warmup-steps", "1%", "--precision", "fp32"]
    factory = ["run", "stabsearch.yaml", "--out", "factory", *length]
    job = [sys.executable, str(SCRIPT), "--steps", str(steps)]
    script = ["run", "--out", "script", *length, "--", *job]
    ours = {
        "--help": ["--help"],
        "init": ["init"],
        "plan, a factory": ["plan", "stabsearch.yaml", *length],
        "run, a factory": factory,
        "the same again": factory,
        "check": ["check", "stabsearch.yaml", "--out", "check", *own, *length],
        "report": ["report", "factory"],
        "diagnose": ["diagnose", "factory"],
        "compare": ["compare", "factory", "factory"],
        "launch, a factory": ["launch", "factory"],
        "run, a script": script,
        "that again": script,
        "launch, a script": ["launch", "script"],
        "watch": ["watch", "--", *job],
        "watch --rewind": ["watch", "--rewind", "--", *job],
        "forecast, a row for ten steps": ["forecast", "runs.csv", "--at", "steps=90000"],
    }
    return {name: [*STABSEARCH, *words] for name, words in ours.items()} | {"the script alone": job}


def main() -> None:
    columns = {}
    for steps in JOB_STEPS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_table(folder / "runs.csv", steps // 10)
            costs = {what: cost_of(command, folder) for what, command in commands(steps).items()}
        columns[f"{steps:,} steps"] = costs
    print(f"{'':32}", *(f"{name:>18}" for name in columns))
    for what in costs:
        print(f"{what:32}", *(f"{column[what]:>18}" for column in columns.values()))


if __name__ == "__main__":
    main()
