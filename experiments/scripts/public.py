"""Sweep and launch programs that we did not write: python experiments/scripts/public.py FOLDER

FOLDER has a folder for each program, with its command line in `cmd`, and in `job_steps` its length
if it does not state one. docs/benchmarks.md lists the programs. Each is swept, launched, and then
run as it is. CPU time is that of all the processes.
"""

import json
import resource
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from stabsearch.logs.stream import LogStream

STABSEARCH = [sys.executable, "-m", "stabsearch"]


def run(command: list[str], folder: Path) -> tuple[float, subprocess.CompletedProcess[bytes]]:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    done = subprocess.run(command, cwd=folder, capture_output=True)
    return used() - before, done


def held_out_loss(done: subprocess.CompletedProcess[bytes]) -> float | None:
    stream = LogStream()
    events = [*stream.feed(done.stderr + done.stdout), *stream.close()]
    losses = [event.validation_loss for event in events if event.validation_loss is not None]
    return losses[-1] if losses else None


def measure(folder: Path, out: Path) -> dict[str, object]:
    command, length = shlex.split((folder / "cmd").read_text()), folder / "job_steps"
    options = ["--json", "--out", str(out), "--set", "workers=1"]
    options += ["--set", f"job_steps={length.read_text().strip()}"] if length.exists() else []
    sweep_seconds, swept = run([*STABSEARCH, "run", *options, "--", *command], folder)
    report = json.loads(swept.stdout)
    _, launched = run([*STABSEARCH, "launch", str(out)], folder)
    job_seconds, default = run(command, folder)
    for name, done in {"launched": launched, "default": default}.items():
        (out / f"{name}.log").write_bytes(done.stderr + done.stdout)
    return {
        "program": folder.name,
        "job_steps": report["job_steps"],
        "job_seconds": round(job_seconds),
        "steps_share": round(report["cost"]["steps"] / report["job_steps"], 3),
        "cpu_share": round(sweep_seconds / job_seconds, 3),
        "own": report["baseline"]["settings"] | {"verdict": report["baseline"]["verdict"]},
        "recommended": report["recommended"],
        "judged_by": (report["forecast"] or {}).get("judged_by"),
        "exit_code": launched.returncode,
        "rewinds": launched.stderr.count(b"stabsearch: rewound"),
        "held_out": held_out_loss(launched),
        "held_out_by_default": held_out_loss(default),
    }


def main(programs: str, *names: str) -> None:
    outs = Path(tempfile.mkdtemp(prefix="public-"))
    for path in sorted(Path(programs).glob("*/cmd")):
        if path.parent.name in names or not names:
            print(json.dumps(measure(path.parent, outs / path.parent.name)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
