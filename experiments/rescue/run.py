"""Rescue jobs that break after a checkpoint, and compare how they end with plain restarts.

python experiments/rescue/run.py --cache DIR [--held-out] [--baselines] [NAME ...]

The cache keeps each job's checkpoint, its runs without stabsearch, and its last rescue.
Empty it after editing a job.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

from jobs import JOBS, Job

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results" / "rescue.json"
STABSEARCH = [sys.executable, "-m", "stabsearch"]


def execute(*command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(
        words, cwd=HERE.parents[1], stdout=subprocess.PIPE, text=True, check=check
    )


def final_loss(*command: object, check: bool = True) -> float | None:
    """Run a command, and return its last held-out loss, or None if it has no finite one."""
    printed = re.findall(r"^held-out loss (\S+)$", execute(*command, check=check).stdout, re.M)
    return float(printed[-1]) if printed and math.isfinite(float(printed[-1])) else None


def script(job: Job) -> list[object]:
    return [sys.executable, HERE / job.script, "--job", job.name]


def baselines(job: Job, folder: Path) -> dict:
    """Make the checkpoint, and return the held-out losses of the runs without stabsearch."""
    stored = folder / "baselines.json"
    if not stored.exists():
        folder.mkdir(parents=True, exist_ok=True)
        execute(*script(job), "--save", folder / "ckpt.pt")
        resume = [*script(job), "--resume", folder / "ckpt.pt"]
        losses = {
            "clean": final_loss(*script(job), "--clean"),
            "clean_other_seed": final_loss(*script(job), "--clean", "--data-seed", 1),
            "restart": final_loss(*resume),
            "half_rate": final_loss(*resume, "--lr-scale", 0.5),
        }
        stored.write_text(json.dumps(losses))
    return json.loads(stored.read_text())


def rescue(job: Job, folder: Path) -> dict:
    """Run `rescue`, then `launch` if it found a cure. What the report lacks is None."""
    out = folder / "rescue"
    shutil.rmtree(out, ignore_errors=True)
    options = ["--within", job.within, "--set", f"job_steps={job.remaining}", "--out", out]
    resume = [*script(job), "--resume", folder / "ckpt.pt"]
    done = execute(*STABSEARCH, "rescue", *options, "--json", "--", *resume, check=False)
    try:
        report = json.loads(done.stdout)
        baseline = report["baseline"]
    except (json.JSONDecodeError, KeyError):
        return {"error": f"no report, exit code {done.returncode}"}
    cause = report["diagnoses"][0]["cause"] if report["diagnoses"] else None
    cure = baseline["fixes"][0]["change"] if baseline["fixes"] else None
    return {
        "cause": cause,
        "right": cause in job.causes,
        "cure": cure,
        "steps_to_break": next(iter(baseline["failed_steps"]), None),
        "cost_steps": report["cost"]["steps"],
        "rescued": final_loss(*STABSEARCH, "launch", out, check=False) if cure else None,
    }


def cells(row: dict) -> dict[str, object]:
    def against_clean(run: str) -> str:
        return "broken" if row[run] is None else f"{row[run] / row['clean'] - 1:+.1%}"

    steps = row.get("steps_to_break")
    return {
        "Job": row["job"],
        "Fault": row["fault"],
        "Cause": row.get("cause") or row.get("error", "-"),
        "Right": {True: "yes", False: "no", None: "-"}[row.get("right")],
        "First cure": row.get("cure") or "-",
        "Steps to the break": steps or "-",
        "Cost": f"{row['cost_steps'] / steps:.1f}x" if steps else "-",
        "Restart": against_clean("restart"),
        "Half the rate": against_clean("half_rate"),
        "Rescued": against_clean("rescued") if row.get("cure") else "-",
        "Clean, other seed": against_clean("clean_other_seed"),
    }


def print_table(rows: list[dict]) -> None:
    table = [cells(row) for row in rows]
    for line in (table[0], ["---"] * len(table[0]), *(row.values() for row in table)):
        print("|", " | ".join(map(str, line)), "|")


def record(row: dict) -> None:
    """Replace this job's row in the results, and keep the others."""
    rows = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    by_job = {each["job"]: each for each in [*rows, row]}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(list(by_job.values()), indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all the open jobs")
    parser.add_argument("--cache", type=Path, required=True, help="a temporary folder")
    parser.add_argument("--held-out", action="store_true", help="add the jobs kept out of tuning")
    parser.add_argument("--baselines", action="store_true", help="only fill the cache")
    args = parser.parse_args()
    if unknown := set(args.names) - set(JOBS):
        parser.error(f"no open job is named {', '.join(sorted(unknown))}")
    jobs = [JOBS[name] for name in args.names or JOBS]
    if args.held_out:
        import held_out

        jobs += held_out.JOBS.values()

    rows = []
    for job in jobs:
        folder = args.cache.resolve() / job.name
        row = {"job": job.name, "fault": job.fault, **baselines(job, folder)}
        if not args.baselines:
            row |= rescue(job, folder)
            record(row)
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
