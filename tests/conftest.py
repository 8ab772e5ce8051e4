import gc
import os
import signal
from pathlib import Path

import pytest

# Workers and commands must run this checkout, wherever the package is installed from.
_PATHS = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
# Two test processes share two cores, and torch's spare threads spin while they wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or `device: auto` would take a developer's GPU, with other rounding and one worker.
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A run in the background starts with these ignored, and so would the commands that tests signal.
for _number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, lambda number, frame: None)


def pytest_collection_modifyitems(items):
    """xdist runs the files of one test last. The longest goes first of them, or a core idles."""
    items.sort(key=lambda item: item.path.name != "test_second_device.py")


def pytest_runtest_setup():
    """Or every full collection, and every search of the heap, walks torch, transformers and Ray."""
    gc.freeze()


@pytest.fixture
def unfixed(monkeypatch):
    """For a test of the verdict alone: the search for a no-go's fixes is most of its time."""
    monkeypatch.setattr("stabsearch.sweep.pipeline.find_fixes", lambda *given: given[-1].baseline)


@pytest.fixture(autouse=True)
def _no_precision_from_an_earlier_test():
    """transformers 4 leaves it in the environment, where the next Trainer would find it."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
