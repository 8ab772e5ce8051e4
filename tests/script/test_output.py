"""What a script says beside its losses."""

import pytest

from stabsearch.core.trial import TrialResult
from stabsearch.judging.rewards import rewards_of
from stabsearch.runners.script.output import Output


@pytest.mark.parametrize(
    "line",
    [
        "reward 27",
        "global_step=108, episodic_return=[27.]",
        "return: array([27.], dtype=float32)",
        "mean reward: tensor([27.0])",
    ],
)
def test_a_reward_is_read_however_its_number_is_wrapped(line):
    output, result = Output(), TrialResult(curves={"loss": [0.0]})
    output.feed(f"{line}\n".encode())
    output.note_rewards(result)
    assert rewards_of(result) == [(1, 27.0)]


def test_only_the_scripts_and_torchs_warnings_are_reported():
    output = Output()
    for path in (
        "/job/train.py",
        "/v/site-packages/torch/nn/loss.py",
        "/v/site-packages/tyro/a.py",
    ):
        output.feed(f"{path}:3: UserWarning: from {path.split('/')[-2]}\n".encode())
    assert [warning.split()[1] for warning in output.warnings] == ["job", "nn"]
