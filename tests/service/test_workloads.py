import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stabsearch.core.errors import StabsearchError
from stabsearch.service.models import Limits, Refusal
from stabsearch.service.workloads import load_workloads


@pytest.fixture
def tiny(server):
    return load_workloads([f"tiny={server.folder / 'tiny.yaml'}"], ["tiny=width"], Limits())["tiny"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"space": {"params": {"note": "data/other"}}}, "may take only"),
        ({"baseline.params.note": "data/other"}, "may take only"),
        ({"space.params.note": [5]}, "may take only"),
        ({"space.params.width": ["data/other"]}, "any number"),
        ({"space.params": {"depth": 2}}, "--open"),
        ({"space.params": None}, "may not set"),
        ({"space": {}}, "may not set"),
        ({"budget": None}, "may not set"),
        ({"scan.forward": True}, "may not set"),
        ({"budget.time": None}, "takes a value"),
        ({"templates.config": "other.yaml"}, "may not set"),
        ({"scale.target": 8}, "may not set"),
        ({"space.params.note": {"low": 1, "high": 2}}, "--open"),
        ({"ranks": 32 * 10**3, "space.batch_size": 32 * 10**3}, "ranks is over"),
        ({"job_steps": 10**8, "budget.share": 0.1}, "budget.share, in steps"),
        ({"job_steps": 10**8, "budget.share": 1e-4, "trial_steps": 10**7}, "search's budget"),
        ({"job_samples": 10**8, "budget.share": 0.1, "space.batch_size": [1, 512]}, "in steps"),
        ({"job_samples": 10**6, "space": {"batch_size": [1, 512], "warmup_steps": "9%"}}, "search"),
        ({"job_samples": 3200, "job_steps": 100}, "both given"),
        ({"seed=1\nworkload": "other.py:build"}, "may not set"),
        ({"space.lr": [{"low": 1}]}, "takes a value"),
        ({"budget.step": 5}, "Did you mean 'budget.steps'"),
        ({"budget.steps": float("nan")}, "not a number"),
        ({"space.precision": "fp8"}, "space.precision: 'fp8'"),
        ({"space.params.width": float("inf")}, "not a number"),
        ({"budget.time": "1" * 60_000}, "longer than"),
        ({"space.batch_size": [1] * 30_000}, "2,000 values"),
        ({"workers": 2}, "limit of 1"),
        ({"budget.trials": 10**6}, "search's budget"),
        ({"trial_steps": 10**6, "job_steps": 10**7}, "search's budget"),
        ({"baseline": {"lr": 1, "warmup_steps": 10**6}, "job_steps": 10**7}, "search's budget"),
        ({"confirm.runs": 50_000}, "confirmation"),
        ({"confirm.risk": 0.001, "confirm.steps": 1000}, "confirmation"),
        ({"budget.time": "1000d"}, "budget.time"),
        ({"space.batch_size": [2, 10**9]}, "batch_size"),
        ({"space.lr": list(range(1, 500))}, "number of rates"),
    ],
)
def test_refuses(tiny, overrides, words):
    with pytest.raises(Refusal, match=words):
        tiny.vet(overrides, "run").accepted()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), kind=st.sampled_from(["run", "check", "rescue"]))
def test_any_value_is_refused_or_can_be_stored(tiny, data, kind):
    keys = st.sampled_from(list(tiny.info().settings))
    overrides = data.draw(st.dictionaries(keys, SCALARS | st.lists(SCALARS), max_size=2))
    with suppress(Refusal):
        vetted = tiny.vet(
            {"baseline.lr": 1, "baseline.warmup_steps": 0, **overrides}, kind
        ).accepted()
        assert json.loads(json.dumps(vetted, allow_nan=False)).keys() >= overrides.keys()


def test_nested_and_dotted_keys_mean_the_same(tiny):
    nested = {"space": {"lr": {"low": 1e-5}, "params.width": [2, 9]}, "workers": "1"}
    expected = {"space.lr.low": 1e-5, "space.params.width": [2, 9], "workers": 1}
    assert tiny.vet(nested, "run").accepted() == expected


def test_the_new_settings_within_the_operators_sizes(server):
    config = server.folder / "scaled.yaml"
    scale = "{param: width, sizes: [2, 4, 8], target: 64, run_target: false}"
    config.write_text(f"{{workload: 'tiny.py:build', job_steps: 9000, scale: {scale}}}")
    scaled = load_workloads([f"s={config}"], ["s=decay"], Limits())["s"]
    given = {"budget.share": "20%", "scale.target": 32, "space.warmup_steps": ["1%"]}
    plan = scaled.vet(given | {"space.params.decay": {"low": 0.01, "high": 1}}, "run").plan
    assert (plan.budget_share, plan.scale.target, plan.axes["warmup_steps"]) == (0.2, 32, [90])
    assert len(plan.axes["params.decay"]) == 5
    too_much = {"scale.target": 128, "scale.run_target": True, "scale.param": "note"}
    assert scaled.vet(too_much, "run").problems.keys() == too_much.keys()


def test_a_check_needs_a_baseline(tiny):
    with pytest.raises(Refusal, match=r"baseline\.lr and baseline\.warmup_steps are missing"):
        tiny.vet({}, "check").accepted()


@pytest.mark.parametrize(
    ("kind", "within", "job_steps", "words"),
    [
        ("rescue", 1000, 10**7, None),
        ("rescue", 10**6, 10**7, "Give a smaller `within`"),
        ("rescue", None, 10**7, "Give a smaller `within`"),
        ("rescue", 50, 40, "`within` (50) is more than the steps that remain"),
        ("check", 30, 40, "only for a rescue"),
    ],
)
def test_a_rescue_is_held_to_the_limit_in_steps(tiny, kind, within, job_steps, words):
    given = {"baseline.lr": 1, "baseline.warmup_steps": 0, "job_steps": job_steps}
    problems = list(tiny.vet(given, kind, within).problems.values())
    assert [words in each for each in problems] == ([True] if words else [])


def test_the_operators_own_config_is_within_the_limits(server):
    tiny = load_workloads([f"t={server.folder / 'tiny.yaml'}"], [], Limits(steps=10))["t"]
    assert tiny.vet({"seed": 3}, "run").accepted() == {"seed": 3}
    with pytest.raises(Refusal, match="limit of 320"):
        tiny.vet({"budget.trials": 17}, "run").accepted()


@pytest.mark.parametrize(
    ("named", "opened", "words"),
    [
        (["tiny.yaml"], [], "write NAME=CONFIG"),
        (["a=tiny.yaml", "a=tiny.yaml"], [], "given twice"),
        (["a=missing.yaml"], [], "Cannot read"),
        (["a=tiny.yaml"], ["b=width"], "write NAME=PARAM"),
    ],
)
def test_bad_arguments(server, monkeypatch, named, opened, words):
    monkeypatch.chdir(server.folder)
    with pytest.raises(StabsearchError, match=words):
        load_workloads(named, opened, Limits())
