"""Run sweeps with one commit's stabsearch, through its public interface, in a process of its own.

As a script it reads one request a line, and answers each with a line of JSON.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FORECASTS = [f"lr_{rate}{end}" for rate in ("best", "limit") for end in ("", "_low", "_high")]
# From a sweep's folder, a live job's name or None, and the config's keys, to the answer.
Sweep = Callable[[Path, str | None, dict], dict]


@contextmanager
def sweeper(commit: str | None) -> Iterator[Sweep]:
    """With no commit, it is the working tree's."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) if commit else ROOT
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "stabsearch"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(source, filter="data")
        with subprocess.Popen(
            [sys.executable, __file__, source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
        ) as process:

            def sweep(out: Path, job: str | None, config: dict) -> dict:
                print(json.dumps([str(out), job, config]), file=process.stdin, flush=True)
                reply = process.stdout.readline()
                if not reply:
                    raise SystemExit("The process that runs the sweeps has ended.")
                return json.loads(reply)

            yield sweep


def answer(out: str, job: str | None, config: dict) -> dict:
    import stabsearch as ss

    target = None
    if job:
        from jobs import JOBS

        target = JOBS[job]
    try:
        report = ss.search(target, out=out, **config).to_dict()
    except ss.StabsearchError as error:
        return {"status": "refused", "reason": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "crashed", "reason": repr(error)}
    forecast = report.get("forecast") or {}
    return {
        "status": report["status"],
        "lr": (report["recommended"] or {}).get("lr"),
        "share": report["cost"]["share_of_job"],
        **{key: forecast.get(key) for key in [*FORECASTS, "lr_safe"]},
        "reason": None if report["recommended"] else report["reason"],
    }


def serve(source: Path) -> None:
    # Whatever a sweep or its workers print must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import stabsearch

    if not Path(stabsearch.__file__).is_relative_to(source):
        raise SystemExit(f"stabsearch was imported from {stabsearch.__file__}, not {source}.")
    for line in sys.stdin:
        start = time.monotonic()
        reply = answer(*json.loads(line)) | {"seconds": round(time.monotonic() - start, 1)}
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
