"""Scripts whose loop is a framework's, and scripts that `accelerate launch` starts."""

import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = {"script": "train_framework.py"}


@pytest.mark.parametrize(("name", "warmup"), [("trainer", 10), ("lightning", 0)])
def test_a_frameworks_script_states_its_job_and_is_asked_to_evaluate(scripts, name, warmup):
    own = scripts.look(name, **SCRIPT).survey
    assert (own.lr, own.job_steps, own.evaluates) == (0.02, 3 * 32, True)
    assert own.warmup_steps == pytest.approx(warmup, abs=1)
    result = scripts.trial(name, 40, own=own, how=SCRIPT, validation=(8, 8))
    assert result.losses == scripts.alone(name, **SCRIPT)["losses"][:40]
    assert result.held_out_loss < result.losses[0] / 2


def test_a_script_is_reached_through_accelerate_launch(scripts):
    launcher = (sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1")
    result = scripts.trial("--steps 60", 20, change={"lr": 0.012}, how={"launcher": launcher})
    edited = scripts.alone("--steps 60 --lr 0.012")["losses"][:20]
    assert result.losses == pytest.approx(edited, rel=1e-5)
