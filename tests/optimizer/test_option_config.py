"""`space.optimizer`, from the config to cells."""

import numpy as np
import pytest
from inline import spec_of

import stabsearch as ss
from stabsearch.config.defaults import make_plan
from stabsearch.config.schema import OptimizerBaseline, OptimizerSpace, validate
from stabsearch.core.axes import axis_named
from stabsearch.core.seeds import seed_for
from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind
from stabsearch.hook.optimizer import OPTIONS
from stabsearch.service.models import Limits
from stabsearch.service.workloads import load_workloads
from stabsearch.stats.kernel import CellPrior


def plan_of(**config):
    return make_plan(validate(config, ""), "", check=False)


def test_the_config_takes_the_options_that_the_hook_sets():
    assert tuple(OptimizerSpace.model_fields) == tuple(OptimizerBaseline.model_fields) == OPTIONS


def test_a_value_a_list_and_a_range_become_axes():
    options = {"beta1": 0.8, "weight_decay": [0, 0.1], "eps": {"low": 1e-8, "high": 1e-4}}
    baseline = {"lr": 0.1, "optimizer": {"beta2": 0.95}}
    plan = plan_of(space={"warmup_steps": 0, "optimizer": options}, baseline=baseline)
    assert plan.axes["optimizer.eps"] == [1e-8, 1e-7, 1e-6, 1e-5, 1e-4]
    assert len(plan.cells) == 10
    shared = {"beta1": 0.8, "beta2": 0.95}
    assert plan.cells[0].to_dict()["optimizer"] == shared | {"eps": 1e-8, "weight_decay": 0}
    assert plan.baseline.to_dict()["optimizer"] == shared
    assert all(plan.cell_at(cell.axes()) == cell for cell in plan.cells)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"space": {"optimizer": {"beta2": [0.9, 1]}}}, "optimizer.beta2: 1 .* below 1"),
        ({"space": {"optimizer": {"momentum": {"low": 0.5, "high": 2}}}}, "below 1"),
        ({"space": {"optimizer": {"weight_decay": -0.1}}}, "Give 0 or more"),
        ({"space": {"optimizer": {"weight_decay": {"low": 0, "high": 0.1}}}}, "log: false"),
        ({"space": {"optimizer": {"eps": 0}}}, "such as 1e-8"),
        ({"space": {"optimizer": {"eps": []}}}, "list is empty"),
        ({"space": {"optimizer": {"eps": True}}}, "not a number"),
        ({"space": {"optimizer": {"betas": [0.9, 0.95]}}}, "`beta1` and `beta2`"),
        ({"space": {"optimizer": {"weightdecay": 0.1}}}, "Did you mean 'weight_decay'"),
        ({"space": {"optimizer": "adamw"}}, "expected keys such as weight_decay"),
        ({"space": {"weight_decay": 0.1}}, "belongs under `optimizer`"),
        ({"baseline": {"optimizer": {"beta2": [0.9, 0.95]}}}, "takes one value"),
    ],
)
def test_a_wrong_value_is_refused_with_its_fix(config, message):
    with pytest.raises(ss.StabsearchError, match=message):
        validate(config, "")


def test_a_cell_gains_an_option_and_then_has_seeds_of_its_own():
    plain = spec_of().settings
    changed = plain.changed({"optimizer.eps": 1e-6}).changed({"optimizer.beta2": 0.95})
    assert "optimizer" not in plain.to_dict()
    assert changed.cell.optimizer == (("beta2", 0.95), ("eps", 1e-6))
    assert Settings.from_dict(changed.to_dict()) == changed
    assert seed_for(0, Kind.CONFIRM, plain) != seed_for(0, Kind.CONFIRM, changed)


def test_betas_lie_at_the_log_of_their_distance_from_one():
    betas = [0.9, 0.99, 0.999]
    assert np.diff(axis_named("optimizer.beta2").coordinates(betas)) == pytest.approx(np.log2(10))
    cells = [spec_of().settings.cell.changed({"optimizer.beta2": beta}) for beta in betas]
    likeness = CellPrior(cells).axes[0].likeness
    assert likeness[0, 1] == pytest.approx(likeness[1, 2])


def test_a_request_to_the_service_may_set_them(tmp_path):
    (tmp_path / "job.py").write_text("def build(trial): ...\n")
    (tmp_path / "job.yaml").write_text("workload: job.py:build\n")
    workload = load_workloads([f"job={tmp_path / 'job.yaml'}"], [], Limits())["job"]
    options = {"beta2": [0.95, 0.999], "eps": {"low": 1e-8, "high": 1e-4}}
    vetted = workload.vet({"space": {"optimizer": options}}, "run")
    assert not vetted.problems
    assert vetted.plan.axes["optimizer.beta2"] == [0.95, 0.999]
    problems = workload.vet({"space.optimizer.beta2": 2}, "run").problems
    assert "below 1" in problems["space.optimizer.beta2"]
