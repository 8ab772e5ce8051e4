"""Jobs that learn nothing are told apart, and a loss that says nothing is not believed."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from inline import check, search, trial_of

import stabsearch as ss
from tests.diagnosis import unlearning as jobs

CELL = {"warmup_steps": 0, "precision": "fp32", "batch_size": 32}
# Each with its rate and its length.
REPORTED = {
    jobs.grpo: (0.05, 500),
    jobs.top1_router: (3e-3, 2000),
    jobs.clip_at_zero: (3e-3, 500),
    jobs.resumed_past_the_end: (1e-3, 500),
    jobs.two_towers: (0.2, 1000),
}
SLOW = pytest.mark.slow
BOTH = pytest.mark.parametrize("command", [check, search], ids=["check", "search"])
MOSTLY_CHECK = pytest.mark.parametrize(
    "command", [check, pytest.param(search, marks=SLOW)], ids=["check", "search"]
)


def answer(command, factory, folder, lr=None, **params):
    own_lr, steps = REPORTED.get(factory, (3e-3, 1000))
    config = {"share": "default", "job_steps": steps, "baseline": {"lr": lr or own_lr} | CELL}
    if command is search:
        config["space"] = CELL
    return command(partial(factory, **params), folder, **config)


def named(value):
    return getattr(value, "__name__", None)


@BOTH
@pytest.mark.parametrize(
    ("factory", "params", "cause", "finding", "advice"),
    [
        (jobs.clip_at_zero, {}, "not_learning", "gradients are zero at the update", "clipping"),
        (jobs.resumed_past_the_end, {}, "bad_schedule", "of 0 throughout", "past its end"),
        (jobs.resumed_past_the_end, {"floor": 1e-7}, "bad_schedule", "1e-07 throughout", "past"),
        (jobs.softmax_of_one, {}, "not_learning", "The loss cannot move", "softmax over one"),
        (jobs.its_own_teacher, {}, "not_learning", "The loss cannot move", "compared with itself"),
    ],
    ids=named,
)
def test_a_fault_of_the_first_steps_is_named(
    tmp_path, command, factory, params, cause, finding, advice
):
    result = answer(command, factory, tmp_path, **params)
    (found,) = result.diagnoses
    assert (result.status, result.baseline.verdict) == ("no_stable_setting", "no_go")
    assert found.cause == cause and finding in found.finding and advice in found.advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "finding", "where"),
    [
        (jobs.siamese, "The features collapse", "0.3 (Linear)"),
        pytest.param(jobs.undone_updates, "The weights do not move", None, marks=SLOW),
        pytest.param(jobs.norm_of_one_feature, "ignores its input", "1 (LayerNorm)", marks=SLOW),
    ],
    ids=named,
)
def test_the_broken_link_is_named(tmp_path, factory, finding, where):
    result = answer(check, factory, tmp_path)
    (found,) = result.diagnoses
    assert (result.baseline.verdict, found.cause, found.where) == ("no_go", "not_learning", where)
    assert finding in found.finding


@SLOW
def test_a_model_that_is_still_on_its_way_is_not_said_to_ignore_its_input(tmp_path):
    result = answer(check, jobs.far_targets, tmp_path)
    assert (result.baseline.verdict, result.diagnoses, result.forecast.lr_best) == (
        "marginal",
        [],
        None,
    )


@MOSTLY_CHECK
def test_a_router_that_only_its_balancing_loss_reaches_is_warned_of(tmp_path, command):
    (warning,) = answer(command, jobs.top1_router, tmp_path).warnings
    assert "balancing loss" in warning and "router.weight, router.bias." in warning


@pytest.mark.slow
@MOSTLY_CHECK
def test_a_policy_that_collapses_is_no_go_by_its_reward(tmp_path, command):
    result = answer(command, jobs.grpo, tmp_path)
    assert result.baseline.verdict == "no_go" and result.forecast.judged_by == "reward"
    assert result.forecast.lr_safe < 0.0125
    assert result.diagnoses[0].cause in ("learning_rate", "warmup")
    assert command is check or result.recommended.lr < 0.0125
    assert ss.load(tmp_path).outcomes == result.outcomes


@pytest.mark.slow
@MOSTLY_CHECK
@pytest.mark.parametrize("factory", [*REPORTED, pytest.param(jobs.siamese, marks=SLOW)], ids=named)
def test_its_cure_is_a_go(tmp_path, command, factory):
    result = answer(command, factory, tmp_path, cured=True)
    assert (result.status, result.baseline.verdict, result.warnings) == ("recommended", "go", [])


@SLOW
def test_a_collapse_gets_its_cause_where_no_replay_can_be_paid_for(tmp_path):
    result = answer(check, jobs.two_towers, tmp_path)
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", "learning_rate")


@BOTH
def test_a_policy_gradient_with_nothing_to_judge_it_by_is_never_a_go(tmp_path, command):
    result = answer(command, jobs.reinforce, tmp_path, gives="nothing")
    assert (result.status, result.baseline.verdict) == ("inconclusive", "marginal")
    assert "we cannot tell" in result.baseline.reason and '"reward"' in result.baseline.reason
    assert "Make the change above" in repr(result) and "carry on" not in repr(result)
    assert (result.diagnoses, result.forecast.lr_best, result.forecast.lr_safe) == ([], None, None)


@pytest.mark.parametrize(("lr", "verdict"), [(3e-3, "go"), pytest.param(0.2, "no_go", marks=SLOW)])
def test_evaluate_judges_it_where_there_is_no_reward(tmp_path, lr, verdict):
    result = answer(check, jobs.reinforce, tmp_path, lr, gives="evaluate")
    assert result.baseline.verdict == verdict
    assert any("judged by `evaluate`" in note for note in result.notes)


@SLOW
def test_a_converged_policy_that_keeps_its_reward_is_a_go_with_no_best_rate(tmp_path):
    result = answer(check, jobs.reinforce, tmp_path, 1e-4, trained_for=600)
    assert (result.baseline.verdict, result.forecast.lr_best) == ("go", None)


@SLOW
def test_no_rate_is_recommended_for_a_policy_that_is_trained_the_wrong_way(tmp_path):
    result = answer(search, jobs.reinforce, tmp_path, sign=-1, trained_for=40)
    assert result.recommended is None and "Check the sign" in result.reason


def _gaussian_policy(model, batch):
    mean = model(batch[0])[:, 0]
    action = (mean + torch.randn_like(mean)).detach()
    return ((action - mean) ** 2 * -(action - batch[1]).square()).mean()


def _stored_advantages(model, batch):
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * (batch[1] - 4.5)).mean()


def _weighted_and_masked(model, batch):
    torch.multinomial(model(batch[0]).detach().softmax(1), 1)  # a sample for the log
    weights = batch[1] * (torch.rand(len(batch[1])) < 0.5)
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * weights).mean()


def _variational(model, batch):
    mean, log_variance = model(batch[0]).chunk(2, 1)
    code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    return (code - batch[0][:, 20:25]).square().mean() + (log_variance.exp() - log_variance).mean()


def _cosine_to_a_teacher(model, batch):
    output = model(batch[0])
    direction = output / output.pow(2).sum(1, keepdim=True).sqrt()
    return -(direction * (batch[0][:, 20:30] - 0.5)).sum(1).mean()


def _weighted_by_a_random_time(model, batch):
    output = model(batch[0])
    return (torch.rand(len(output), 1).type_as(output) * (output - 1) ** 2).mean()


def _pseudo_labels(model, batch):
    sure, labels = model(batch[0] + torch.randn_like(batch[0])).detach().softmax(1).max(1)
    return (F.cross_entropy(model(batch[0]), labels, reduction="none") * (sure > 0.12)).mean()


@pytest.mark.parametrize(
    ("loss", "is_surrogate"),
    [
        (_gaussian_policy, True),
        (_stored_advantages, True),
        (jobs.classify, False),
        (_weighted_and_masked, False),
        (_variational, False),
        (_cosine_to_a_teacher, False),
        (_weighted_by_a_random_time, False),
        (_pseudo_labels, False),
    ],
    ids=named,
)
def test_a_policy_gradient_is_told_from_losses_that_look_like_one(loss, is_surrogate):
    result = trial_of(lambda trial: jobs.job(trial, jobs.mlp(64, 16, 10), loss), lr=1e-3, steps=3)
    assert (result.outcome, result.surrogate_loss) == ("stable", is_surrogate)
