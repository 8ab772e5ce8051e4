"""A large frozen base is read once, and every trial finds it as it was read."""

import pytest

from experiments.speed.memory import sweep

pytestmark = pytest.mark.slow


def test_a_frozen_base_is_neither_copied_nor_changed_by_any_trial(tmp_path):
    result, calls = sweep(tmp_path, trials=30)
    assert result.outcomes.keys() & {"nonfinite", "diverged"}
    assert set(result.trials.precision) == {"fp32", "fp16-mixed", "bf16-true"}
    assert len(calls) > 30
    assert len({(call["base"], call["address"]) for call in calls}) == 1
