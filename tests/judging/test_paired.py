import numpy as np
import pytest
from inline import spec_of

from stabsearch.core.trial import Outcome, Trial, TrialResult
from stabsearch.judging.comparison import judge


@pytest.mark.parametrize(("fall", "learns"), [(0.25, True), (0.0, False)])
@pytest.mark.parametrize("seed", range(5))
def test_a_scripts_long_runs_are_held_against_a_short_gentle_one(fall, learns, seed):
    """A fine-tune falls by little more than its batches differ, and its first batch is easy."""
    batches = 4.25 + np.random.default_rng(seed).normal(0, 0.2, 650)
    batches[0] = 4.05
    trained = batches - fall * np.linspace(0, 1, 650) ** 0.1
    curves = {2e-5: batches[:100], 1e-3: trained, 2e-3: trained + 1e-3 * (trained != 4.05)}
    trials = [
        Trial(
            number=number,
            spec=spec_of(lr=lr, steps=len(losses)),
            result=TrialResult(
                outcome=Outcome.STABLE, steps=len(losses), curves={"loss": losses.tolist()}
            ),
        )
        for number, (lr, losses) in enumerate(curves.items())
    ]
    assert judge(trials)[trials[1]].learns == learns
