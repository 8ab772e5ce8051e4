import json
import subprocess
import sys

import pytest

SCRIPT = "train_resumed.py"


@pytest.mark.slow
@pytest.mark.parametrize("has_ranks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_script_is_rescued_and_launched_with_no_edit(scripts, torchrun, has_ranks):
    how = {"script": SCRIPT, "launcher": torchrun if has_ranks else (sys.executable,)}
    subprocess.run(scripts.command("", SCRIPT), cwd=scripts.folder, check=True)
    out = f"rescue-{has_ranks}"
    options = ["--within", 100, "--set", "job_steps=200"]
    report = scripts.sweep("rescue", out, "--resume saved.pt", *options, **how)
    assert (report["exit_code"], report["baseline"]["failed_steps"]) == (1, [70])
    assert (report["diagnoses"][0]["cause"], report["diagnoses"][0]["step"]) == ("bad_batch", 70)
    assert report["cost"]["steps"] <= 700

    launched = scripts.stabsearch("launch", out)
    assert launched.returncode == 0, launched.stderr
    assert "rewound" not in launched.stderr
    assert json.loads(launched.stdout.splitlines()[-1])["accuracy"] > 0.85


def test_a_command_with_a_placeholder_for_the_rate_is_told_to_leave_it_out(scripts):
    done = scripts.stabsearch("rescue", "--", sys.executable, "train.py", "--lr", "{lr}")
    assert done.returncode == 2
    assert "with no {lr}" in done.stderr
