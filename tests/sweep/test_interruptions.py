"""Work that is cut off is counted, and a sweep that carries on decides as it did before."""

import json
import subprocess
import sys
from unittest import mock

import pytest
from inline import InlineExecutor, faults, search

import stabsearch as ss
from experiments.faults.kills import wait_for
from stabsearch.core.trial import Outcome
from stabsearch.executors.trial_runner import HEARTBEAT_SECONDS
from stabsearch.store.folder import SPENDING
from stabsearch.sweep.meter import Meter

pytestmark = pytest.mark.slow

# While the file `hold` is there, a run that reaches step 150 waits. A worker reports only a new
# step, and none too soon after the last, so the last ten are slow enough to be reported.
JOB = f"""
import os, sys, time
lr, x = float(sys.argv[1]), 3.0
for step in range(1, int(sys.argv[2]) + 1):
    if 140 < step <= 150 and os.path.exists("hold"):
        time.sleep({2 * HEARTBEAT_SECONDS})
    x -= lr * x
    print("step", step, "loss", 0.1 + x * x, flush=True)
    while step == 150 and os.path.exists("hold"):
        time.sleep(0.05)
"""


def steps_in_flight(folder):
    path = folder / SPENDING
    return json.loads(path.read_text())["steps"] if path.exists() else 0


def test_the_steps_that_a_kill_cuts_off_are_reported_and_stay_within_the_share(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "hold").touch()
    command = [sys.executable, "-m", "stabsearch", "run", "--out", "out", "--set", "workers=1"]
    command += ["--set", "job_steps=20000", "--set", "budget.share=0.1"]
    command += ["--", sys.executable, "-S", "job.py", "{lr}", "{job_steps}"]
    with subprocess.Popen(command, cwd=tmp_path) as driver:
        try:
            wait_for(lambda: steps_in_flight(tmp_path / "out") > 140, seconds=240)
        finally:
            driver.kill()
    killed = ss.load(tmp_path / "out").cost
    assert 140 < killed.interrupted_steps <= 150 and killed.seconds > 0
    (tmp_path / "hold").unlink()
    subprocess.run(command, cwd=tmp_path, check=True)
    result = ss.load(tmp_path / "out")
    cost = result.cost
    assert cost.interrupted_steps == killed.interrupted_steps and cost.seconds > killed.seconds
    assert cost.steps == result.trials.steps.sum() + cost.preflight_steps + cost.interrupted_steps
    assert cost.steps / 20_000 <= cost.share_of_job + 1e-4 <= 0.1


@pytest.mark.parametrize(
    ("step_seconds", "startup_seconds"),
    [(0.01, 0.0), (0.01, 0.2), (0.01, 1.0), (2.0, 0.0)],
    ids=["a few steps", "only the starts", "not even the starts", "less than a step"],
)
def test_a_sweep_that_carries_on_keeps_the_lengths_that_the_clock_chose(
    tmp_path, step_seconds, startup_seconds
):
    """The race has one second left. The sweep carries on with all its time, and quicker steps."""

    def sweep(seconds_gone, speed, interrupted_at=None):
        def submit(executor, ticket, spec, real=InlineExecutor.submit):
            if spec.kind == interrupted_at:
                raise KeyboardInterrupt
            real(executor, ticket, spec)
            result = executor._finished[-1].result
            result.step_seconds, result.startup_seconds = step_seconds / speed, startup_seconds

        with (
            mock.patch.object(Meter, "seconds", seconds_gone),
            mock.patch.object(InlineExecutor, "submit", submit),
        ):
            return search(faults.healthy, tmp_path, share=0.1, job_steps=20_000, budget=budget)

    budget = {"share": 0.1, "time": "1000s"}
    with pytest.raises(KeyboardInterrupt):
        sweep(seconds_gone=999.0, speed=1, interrupted_at="confirm")
    raced = ss.load(tmp_path).trials.query("kind == 'longer'")
    assert len(raced) >= 2 and raced.planned_steps.max() < 100
    resumed = sweep(seconds_gone=0.0, speed=10).trials.query("kind == 'longer'")
    assert list(resumed.number) == list(raced.number)


def test_a_run_that_hung_counts_against_the_share_when_it_is_run_again(tmp_path):
    def submit(executor, ticket, spec, real=InlineExecutor.submit):
        if spec.kind == "longer" and hung:
            raise KeyboardInterrupt
        real(executor, ticket, spec)
        if spec.kind == "longer":
            hung.append(spec)
            executor._finished[-1].result.outcome = Outcome.TIMEOUT

    hung = []
    config = {"share": 0.1, "job_steps": 20_000}
    with mock.patch.object(InlineExecutor, "submit", submit), pytest.raises(KeyboardInterrupt):
        search(faults.healthy, tmp_path, **config)
    result = search(faults.healthy, tmp_path, **config)
    assert "timeout" in set(result.trials.outcome) and result.cost.share_of_job <= 0.1
