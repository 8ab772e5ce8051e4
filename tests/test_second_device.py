"""The tests of tests/gpu on a stand-in for a GPU, without what `make test-gpu` must not need."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

START = """
import sys
sys.modules.update(dict.fromkeys(["ray", "fastapi", "uvicorn"]))  # importing one now raises
import pytest
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/gpu"]))
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the stand-in needs a newer torch")
def test_trials_sweeps_diagnoses_and_the_guard_pass_on_a_second_device(tmp_path):
    settings = {
        "TEST_DEVICE": "second",
        "TEST_REPORT": str(tmp_path / "report.json"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", START],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["device"], report["failed"]) == ("second", {})
    assert report["passed"] > 50 and report["peak_memory"] and report["loop"]
    may_skip = (
        "test_adapters.py",
        "test_cuda.py",
        "test_ranks.py",
        "test_any_device.py",
        "test_large_bases.py::test_a_job",
    )
    assert all(name.startswith(may_skip) for name in report["skipped"])
