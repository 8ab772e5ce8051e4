"""A script's loop is measured as a factory's is, and its printed reward is read."""

from functools import cache

import pytest

from stabsearch.core.experiment import Experiment
from stabsearch.diagnosis.causes.broken_links import features_collapse, loss_cannot_move
from stabsearch.judging.rewards import rewards_of

HOW = {"script": "train_unlearning.py"}


@cache
def survey(scripts):
    return scripts.look("sound", **HOW).survey


def run(scripts, kind, steps, **how):
    experiment = Experiment(**how) if how else None
    return scripts.trial(kind, steps, own=survey(scripts), how=HOW, experiment=experiment)


@pytest.mark.slow
def test_a_policy_gradient_is_recognised_and_its_reward_is_read(scripts):
    result = run(scripts, "policy", 200)
    steps, rewards = zip(*rewards_of(result), strict=True)
    assert result.surrogate_loss and not run(scripts, "sound", 10).surrogate_loss
    assert len(steps) >= 40 and max(rewards[:3]) < 0.5 < min(rewards[-3:])


def test_gradients_that_are_cleared_before_the_update_are_found(scripts):
    assert run(scripts, "cleared", 3, audit_for=3).audit.weights.zeroed[0] == "0.weight"
    assert not run(scripts, "sound", 3, audit_for=3).audit.weights.zeroed


def test_a_replay_finds_the_broken_link(scripts):
    flat, collapsed, sound = (
        run(scripts, kind, steps, ablate_layers=True)
        for kind, steps in [("one_class", 10), ("siamese", 400), ("sound", 100)]
    )
    assert loss_cannot_move(flat) and not features_collapse(flat)
    assert features_collapse(collapsed) and not loss_cannot_move(collapsed)
    assert not (loss_cannot_move(sound) or features_collapse(sound))


def test_a_script_that_skips_its_nan_losses_has_gone_nan(scripts):
    result = run(scripts, "skips", 60)
    assert (result.outcome, result.phase, result.steps) == ("nonfinite", "loss", 21)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "verdict", "words"),
    [
        ("policy", "go", "It passed"),
        ("policy 1.0", "no_go", "It fails"),
        ("silent_policy", "marginal", "cannot tell whether it learns. Have the script print"),
    ],
)
def test_a_script_is_judged_by_the_reward_that_it_prints(scripts, flags, verdict, words):
    baseline = scripts.sweep("check", flags.replace(" ", "-"), flags, **HOW)["baseline"]
    assert baseline["verdict"] == verdict and words in baseline["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_rewound"), [("critic", False), ("silent_critic", True)])
def test_a_rise_of_the_loss_is_no_break_in_a_job_that_prints_a_reward(scripts, kind, is_rewound):
    done = scripts.stabsearch("watch", "--rewind", "--", *scripts.command(kind, **HOW))
    assert ("rewound from" in done.stderr) == is_rewound, done.stderr
