"""A sweep's decisions do not depend on which worker is quickest."""

import random

import pytest
import synthetic
from synthetic import limit_at, sweep_of

from stabsearch.core.summary import Conclusion
from stabsearch.sweep.pipeline import answer


def swept(folder, monkeypatch, slots, order):
    rng, busiest = random.Random(order), [0]

    def collect(oracle, timeout):
        busiest[0] = max(busiest[0], len(oracle._waiting))
        return [oracle._waiting.pop(rng.randrange(len(oracle._waiting)))]

    monkeypatch.setattr(synthetic.Oracle, "collect", collect)
    space = {"warmup_steps": [0, 80], "batch_size": [8, 32]}
    folder = folder / str(order)
    folder.mkdir()
    sweep, specs = sweep_of(
        folder, limit_at(0.05, 0.3), slots=slots, space=space, scan=False, budget={"trials": 16}
    )
    monkeypatch.setattr(sweep.triage, "audit", lambda settings: True)
    answer(sweep, conclusion := Conclusion())
    assert busiest[0] == slots
    return specs, conclusion.recommended


@pytest.mark.parametrize("slots", [2, 4])
def test_the_same_trials_are_run_in_whatever_order_they_end(tmp_path, monkeypatch, slots):
    first, second = (swept(tmp_path, monkeypatch, slots, order) for order in (0, 1))
    assert first == second and first[1]
