"""Shares, percentages and ranges."""

import pytest

from stabsearch.core.errors import StabsearchError

LONG = "workload: modèle.py:build\njob_steps: 100000\n"


def test_a_warmup_is_in_steps_or_a_percentage_of_the_job(plan_of):
    text = "space: {warmup_steps: [0.5%, 2 %, 2000]}\nbaseline: {lr: 1, warmup_steps: 1%}"
    plan = plan_of(LONG + text)
    assert (plan.axes["warmup_steps"], plan.baseline.cell.warmup_steps) == ([500, 2000], 1000)


def test_default_warmups_follow_the_job_unless_lengths_are_set(plan_of):
    assert plan_of(LONG + "budget: {share: 10%}").axes["warmup_steps"] == [250, 1000]
    assert plan_of(LONG).axes["warmup_steps"] == [250, 1000]
    assert plan_of(LONG + "trial_steps: 100").axes["warmup_steps"] == [0, 5, 15, 40]


def test_lengths_and_seeds_that_are_set_are_kept_under_a_share(plan_of):
    plan = plan_of(LONG + "budget: {share: 0.1}\ntrial_steps: 33\nconfirm: {runs: 4, steps: 1500}")
    cell = plan.cells[-1]
    assert (plan.trial_length(cell), plan.confirm_length(cell)) == (33, 1500)
    assert plan.confirm_count(cell) == plan.required_runs == 4


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("{low: 1e-4, high: 1}", [1e-4, 1e-3, 1e-2, 0.1, 1.0]),
        ("{low: 0, high: 0.4, log: false}", [0.0, 0.1, 0.2, 0.3, 0.4]),
        ("{low: 4, high: 64}", [4, 8, 16, 32, 64]),
    ],
)
def test_a_range_is_spread_into_values_of_its_own_type(plan_of, given, values):
    axis = plan_of(LONG + f"space: {{params: {{x: {given}}}}}").axes["params.x"]
    assert (axis, type(axis[1])) == (values, type(values[1]))


def test_a_list_of_clipping_norms_is_an_axis_that_may_hold_none(plan_of):
    plan = plan_of(LONG + "space: {warmup_steps: 0, max_grad_norm: [null, 1]}")
    assert [cell.max_grad_norm for cell in plan.cells] == [None, 1.0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("budget: {share: 0.1}", "Add `job_steps`"),
        ("space: {warmup_steps: 2%}", "Add `job_steps`"),
        ("space: {warmup_steps: 0.02}", "write 2%"),
        ("space: {warmup_steps: 120%}", "between 0% and 100%"),
        ("scale: {param: w, sizes: [1, 2, 4], target: 16}", "scale needs the job's length"),
        ("scale: {param: w, sizes: [1, 2], target: 16}", "3 to 12 small sizes"),
        ("scale: {param: w, sizes: [1, 2, 4], target: 4}", "must be above every size"),
        ("scale: {param: w, sizes: [0, 2, 4], target: 8}", "not a size"),
        ("scale: {param: w, sizes: [1, 2, 4]}", "scale.target is missing"),
        ("scale: {param: w, sizes: [1, 2, 4], target: 8}\nspace: {params: {w: 3}}", "both"),
        ("budget: {share: 0}", "budget.share"),
        ("space: {params: {x: {low: 0, high: 1}}}", "Add `log: false`"),
        ("space: {params: {x: {low: 2, high: 1}}}", "Swap them"),
        ("space: {params: {x: {low: 1}}}", r"space.params.x.high"),
        ("space: {params: {x: {low: 1, hihg: 2}}}", "high"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(plan_of, text, words):
    with pytest.raises(StabsearchError, match=words):
        plan_of("workload: modèle.py:build\n" + text)
