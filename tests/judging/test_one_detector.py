"""A trial, a script, a study, a log and the guard say the same of one curve."""

import numpy as np
import optuna
import pytest
import torch
from click.testing import CliRunner
from inline import faults, trial_of

import stabsearch as ss
from stabsearch.cli.main import commands

STEPS = 900
FALL = 0.2 + 2.1 * np.exp(-np.arange(STEPS) / 40)
NOISE = np.random.default_rng(0).lognormal(0, 0.03, STEPS)
CURVES = {
    "healthy": (FALL * NOISE, False),
    "a spike": (np.where(abs(np.arange(STEPS) - 300) < 3, 9.0, FALL) * NOISE, False),
    "a jump that stays": (np.where(np.arange(STEPS) < 300, FALL, 2.3) * NOISE, True),
}


def a_trial_fails(losses, folder):
    def build(trial):
        model, steps = faults.mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
        optimizer.register_step_post_hook(lambda *_: steps.append(None))

        def loss(model, batch):
            real = faults.cross_entropy(model, batch)
            return real - real.detach() + losses[min(len(steps), STEPS - 1)]

        return faults.workload(model, loss=loss, optimizer=optimizer)

    return trial_of(build, steps=STEPS).failed


def a_study_prunes(losses, folder):
    trial = optuna.create_study(pruner=ss.DivergencePruner()).ask()
    for step, loss in enumerate(losses):
        trial.report(loss, step)
        if trial.should_prune():
            return True
    return False


def a_log_is_broken(losses, folder):
    lines = (f"step {step} loss {loss:.4f}\n" for step, loss in enumerate(losses, 1))
    (folder / "train.log").write_text("".join(lines))
    return CliRunner().invoke(commands, ["inspect", str(folder / "train.log")]).exit_code == 1


def the_guard_stops(losses, folder):
    guard = ss.Guard()
    try:
        for loss in losses:
            guard.step(loss)
    except ss.TrainingBroke:
        return True
    return False


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("judge", [a_trial_fails, a_study_prunes, a_log_is_broken, the_guard_stops])
def test_all_agree(judge, name, tmp_path):
    losses, is_broken = CURVES[name]
    assert judge(losses.tolist(), tmp_path) == is_broken
