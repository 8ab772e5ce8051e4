"""An axis is chosen by a comparison on the same seed, or is said not to have been."""

import math

import pytest
import torch
from inline import faults, search

import stabsearch as ss

built = set()


@ss.cached
def points():
    return torch.randn(50_000, 16).split(48_000)


def far_from_zero(trial):
    """Its weights belong at 3, so any weight decay holds it back."""
    built.add((trial.batch_size, trial.job_steps, trial.warmup_steps))
    model = torch.nn.ParameterList([torch.zeros(16)])
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, weight_decay=1e-9)
    data, held_out = points()
    return ss.Workload(
        model=model,
        data=data,
        validation=held_out,
        loss=lambda model, batch: (model[0] - 3 - batch).square().mean(),
        optimizer=optimizer,
    )


@pytest.mark.parametrize("order", [1, -1])
def test_the_better_value_wins_in_whatever_order_they_are_listed(tmp_path, order):
    space = {"optimizer": {"weight_decay": [0.001, 0.1][::order]}}
    result = search(far_from_zero, tmp_path, share="default", job_steps=20_000, space=space)
    (choice,) = result.choices
    assert (choice.axis, choice.value, choice.basis) == ("optimizer.weight_decay", 0.001, "better")
    assert result.recommended.optimizer == {"weight_decay": 0.001}
    compared = result.trials.query("kind == 'longer'").groupby(["seed", "lr", "planned_steps"])
    assert compared["optimizer.weight_decay"].nunique().max() == 2
    assert "Compared " in repr(result) and "0.001 beat 0.1." in repr(result)


def test_values_that_end_alike_are_a_tie(tmp_path):
    space = {"optimizer": {"weight_decay": [1e-5, 1e-4]}}
    result = search(far_from_zero, tmp_path, share="default", job_steps=20_000, space=space)
    assert [choice.basis for choice in result.choices] == ["tie"]


def test_an_axis_that_the_budget_cannot_compare_is_said_not_to_have_been(tmp_path):
    space = {"warmup_steps": [500, 1000]}
    result = search(far_from_zero, tmp_path, share=0.1, job_steps=20_000, space=space)
    assert [(c.value, c.basis) for c in result.choices] == [(1000, "not_compared")]
    assert "Chosen without a comparison: warmup 1000." in repr(result)


def test_batch_sizes_at_equal_steps_are_said_to_see_unequal_data(tmp_path):
    result = search(faults.healthy, tmp_path, share="default", space={"batch_size": [16, 64]})
    assert "compared at equal steps" in " ".join(result.notes)


@pytest.mark.slow
def test_under_job_samples_batch_sizes_are_compared_on_equal_data(tmp_path):
    built.clear()
    space = {"batch_size": [16, 64], "warmup_steps": "0.5%"}
    result = search(far_from_zero, tmp_path, share="default", job_samples=1_280_000, space=space)
    assert {(16, 80_000, 400), (64, 20_000, 100)} <= built
    assert {(size, steps) for size, steps, _ in built} == {(16, 80_000), (64, 20_000)}
    longer = result.trials.query("kind == 'longer'")
    first = longer[longer.seed == longer.seed.iloc[0]].groupby("batch_size").planned_steps.first()
    assert math.isclose(16 * first[16], 64 * first[64], rel_tol=0.01)
    chosen = result.recommended
    assert result.job_steps == result.forecast.steps == 1_280_000 // chosen.batch_size
    assert chosen.warmup_steps == result.job_steps // 200
    assert [choice.basis for choice in result.choices] in (["better"], ["tie"])
    assert result.cost.share_of_job <= 0.12 and "equal steps" not in " ".join(result.notes)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"job_steps": 100}, "Keep one"),
        ({"command": ["python", "train.py", "{lr}"]}, "needs the script's batch size"),
    ],
)
def test_job_samples_that_cannot_give_a_length_are_refused(tmp_path, config, words):
    target = None if "command" in config else far_from_zero
    with pytest.raises(ss.StabsearchError, match=words):
        search(target, tmp_path, share="default", job_samples=10_000, **config)
