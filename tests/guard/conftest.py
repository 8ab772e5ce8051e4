import pytest
from torch._dynamo.utils import counters


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    """Whatever other tests in this process did: the guard hooks no model once something is."""
    monkeypatch.setitem(counters, "stats", counters.default_factory())
