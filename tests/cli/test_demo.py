import json
import subprocess
import sys

import pytest


def demo(folder, *words):
    command = [sys.executable, "-m", "stabsearch", "demo", "--json", "--out", str(folder), *words]
    return json.loads(subprocess.run(command, capture_output=True, text=True).stdout)


def test_it_prunes_nan_trials_cures_them_with_a_warmup_and_recommends(tmp_path):
    report = demo(tmp_path, "--set", "workers=2", "--set", "device=cpu")
    verdict = report["baseline"]
    assert report["status"] == "recommended" and report["cost"]["share_of_job"] <= 0.1
    assert report["outcomes"]["nonfinite"] > 5 and verdict["verdict"] == "no_go"
    assert any("warmup_steps" in f["change"] for f in verdict["fixes"] + verdict["partial_fixes"])


@pytest.mark.slow
def test_it_takes_the_lengths_that_release_0_1_did(tmp_path):
    lengths = ["job_steps=100", "trial_steps=20", "budget.trials=4", "confirm=false"]
    report = demo(tmp_path, *(f"--set={each}" for each in lengths))
    assert (report["job_steps"], report["cost"]["search_trials"]) == (100, 4)
