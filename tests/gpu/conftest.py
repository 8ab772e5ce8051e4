"""The tests of devices and ranks. TEST_DEVICE says what they run on.

`cuda`, as in `make test-gpu`, writes gpu-report.json. `second` is second_device.py, and is run by
tests/test_second_device.py. Left unset, only the tests that a CPU can run are run.
"""

import json
import os
import platform
import time
from importlib import metadata
from pathlib import Path

import pytest
import torch

NAME = os.environ.get("TEST_DEVICE", "cpu")
REPORT = Path(os.environ.get("TEST_REPORT", "gpu-report.json"))
PACKAGES = {"torch", "optuna", "numpy", "transformers", "accelerate", "lightning", "peft"}

if NAME == "second":
    from gpu.second_device import DEVICE
else:
    DEVICE = torch.device("cuda:0" if NAME == "cuda" else "cpu")

collect_ignore_glob = ["test_*"] if torch.__version__ < "2.6" else []  # it has no `fully_shard`
began, results, measured = time.monotonic(), {}, {}


def pytest_configure():
    if NAME == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("Torch finds no GPU. Use an environment with its CUDA build.")


@pytest.fixture
def device(monkeypatch):
    """Not the CPU. Sweeps in the test's own process run on it too."""
    if NAME == "cpu":
        pytest.skip("run by tests/test_second_device.py, and by `make test-gpu`")
    monkeypatch.setattr("stabsearch.runners.factory.precision.resolve_device", lambda *_: DEVICE)
    return DEVICE


@pytest.fixture(scope="session")
def real_device():
    """The GPU, or else the CPU: for what needs a compiler, or processes of its own."""
    if NAME == "second":
        pytest.skip("needs a real device")
    return DEVICE


@pytest.fixture(scope="session")
def cuda():
    if NAME != "cuda":
        pytest.skip("needs a GPU: `make test-gpu`")
    return DEVICE


@pytest.fixture
def figures():
    """What is put here goes into the report."""
    return measured


def pytest_runtest_logreport(report):
    """The file is written after each test, so a run that is cut off leaves one too."""
    if NAME != "cuda" and "TEST_REPORT" not in os.environ:
        return
    if report.when == "call" or not report.passed:
        why = report.longreprtext.strip()[-400:]
        results[report.nodeid.rpartition("/")[2]] = report.outcome, why
    if report.when != "teardown":
        return
    contents = {
        "device": torch.cuda.get_device_name() if NAME == "cuda" else NAME,
        "gpus": torch.cuda.device_count(),
        "versions": versions,
        "seconds": round(time.monotonic() - began),
        "passed": sum(outcome == "passed" for outcome, _ in results.values()),
        **{
            kind: {name: why for name, (outcome, why) in results.items() if outcome == kind}
            for kind in ("failed", "skipped")
        },
        **measured,
    }
    REPORT.write_text(json.dumps(contents, indent=1) + "\n")


versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
versions |= {
    name: each.version for name in sorted(PACKAGES) for each in metadata.distributions(name=name)
}
