"""Typed fields, and extensions, without a browser."""

import pytest

from stabsearch.core.summary import Cost, Summary
from stabsearch.hook.optimizer import OPTIONS
from stabsearch.service.estimate import estimate
from stabsearch.service.extension import budget_to_raise, extended
from stabsearch.service.form import fields_of, read_fields, take_within
from stabsearch.service.models import Limits, Sweep
from stabsearch.service.workloads import load_workloads


@pytest.fixture
def tiny(server):
    return load_workloads([f"tiny={server.folder / 'tiny.yaml'}"], ["tiny=width"], Limits())["tiny"]


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("space.warmup_steps", "0,10,40", {"space.warmup_steps": [0, 10, 40]}),
        ("space.warmup_steps", " [0, 2%] ", {"space.warmup_steps": [0, "2%"]}),
        ("space.max_grad_norm", "1, null", {"space.max_grad_norm": [1, None]}),
        ("space.params.width", "{low: 1}", {"space.params.width.low": 1}),
        ("job_steps", "1_000", {"job_steps": 1000}),
        ("job_steps", " ", {}),
        ("job_steps", "100.000", "is ambiguous"),
        ("space.warmup_steps", "2,500", "is ambiguous"),
        ("baseline.lr", "0,001", "is ambiguous"),
        ("space.warmup_steps", "0,,10", "cannot be read. Write a value"),
        ("space.warmup_steps", "[0, 10", "cannot be read. Write a value"),
        ("budget.share", "%10", "cannot be read. Write a value"),
    ],
)
def test_text_is_read_as_a_config_reads_it(key, text, expected):
    overrides, errors = read_fields({key: text})
    assert (
        expected in errors[key]
        if isinstance(expected, str)
        else (overrides, errors) == (expected, {})
    )


@pytest.mark.parametrize(
    ("text", "within"), [("1e3", 1000), ("0", None), ("1,500", None), ("soon", None)]
)
def test_within_is_a_count(text, within):
    overrides, errors = read_fields({"within": text})
    assert take_within(overrides, errors) == within
    assert (overrides, list(errors)) == ({}, [] if within else ["within"])


def test_fields_that_would_undo_each_other_are_an_error():
    typed = {"confirm": "false", "confirm.runs": "2", "space.lr": "1, 2", "space.lr.low": "0.1"}
    assert read_fields(typed)[1].keys() == {"confirm", "space.lr"}


def test_every_setting_has_a_field_with_help(tiny):
    fields = [*fields_of(tiny, "run"), *fields_of(tiny, "check"), *fields_of(tiny, "rescue")]
    ranges = ["params.width", *(f"optimizer.{name}" for name in OPTIONS)]
    ends = {f"space.{name}.{end}" for name in ranges for end in ("low", "high", "log")}
    assert {field.key for field in fields} == {"within", *tiny.info().settings} - ends
    assert all(field.help and "." not in field.label for field in fields)


def test_all_the_errors_come_at_once(tiny):
    given = {"job_steps": -1, "baseline.precision": "fp8", "budget.time": "900d", "device": "cpu"}
    assert tiny.vet(given, "run").problems.keys() == given.keys()
    assert tiny.vet({}, "check").missing == ["baseline.lr", "baseline.warmup_steps"]


def test_the_estimate_follows_the_share(tiny):
    plan = tiny.vet({"job_steps": 50_000, "budget.share": "10%"}, "run").plan
    assert estimate(plan).endswith(
        "at most 10% of a job of 50,000 steps, or the cost of 5,000 of its steps."
    )


SHARE = {"job_steps": 10_000, "budget.share": 0.1}
BASELINE = {"baseline.lr": 1, "baseline.warmup_steps": 0}


@pytest.mark.parametrize(
    ("given", "kind", "key"),
    [
        ({}, "run", "budget.trials"),
        ({"budget.trials": None}, "run", "budget.steps"),
        (BASELINE, "check", "confirm.runs"),
        (BASELINE | SHARE, "check", "budget.share"),
    ],
)
def test_the_budget_to_raise_is_found_once(tiny, monkeypatch, given, kind, key):
    sweep = Sweep.model_construct(set=given, kind=kind)
    assert budget_to_raise(tiny, sweep) == key
    monkeypatch.setattr(tiny, "vet", None)
    assert budget_to_raise(tiny, sweep) == key


@pytest.mark.parametrize(
    ("given", "state", "changes", "words", "overrides"),
    [
        ({}, "done", {"budget.trials": 20}, "up to 4 trials", {"budget.trials": 20}),
        (
            {},
            "done",
            {"budget.steps": 900},
            "up to 600 steps",
            {"budget.trials": None, "budget.steps": 900},
        ),
        ({}, "done", {"budget.trials": 17}, "up to 1 trial to", None),
        ({}, "done", {"budget.trials": 9}, "has already run 16 trials", {"budget.trials": 9}),
        ({}, "done", {"confirm.runs": 2}, "already confirmed on 3 runs", None),
        ({}, "cancelled", {}, "carries on from its 20 trials", {}),
        (SHARE, "done", {"budget.share": 0.3}, "the cost of 2,000 of its steps", None),
        (SHARE, "cancelled", {"budget.share": 0.0001}, "carries on from its 20 trials", None),
        ({}, "done", {"budget.share": 20}, "the cost of 800 of its steps", None),
    ],
)
def test_an_extension_says_what_it_adds(tiny, given, state, changes, words, overrides):
    cost = Cost(trials=20, steps=500, search_trials=16, search_steps=300, seconds=1)
    sweep = Sweep.model_construct(set=given, kind="run", state=state)
    found = extended(tiny, sweep, Summary.model_construct(cost=cost, diagnoses=[]), changes)
    assert words in " ".join([found.adds, found.why_nothing, *found.vetting.problems.values()])
    assert overrides in (None, found.vetting.overrides)


def test_an_extension_of_the_default_budget_counts_all_that_was_spent(server):
    (server.folder / "plain.yaml").write_text("{workload: 'tiny.py:build', job_steps: 20000}")
    plain = load_workloads([f"p={server.folder / 'plain.yaml'}"], [], Limits())["p"]
    stored = plain.vet({}, "run").plan
    cost = Cost(
        trials=9, steps=4000, search_trials=5, search_steps=400, seconds=1, share_of_job=0.2
    )
    summary = Summary.model_construct(cost=cost, diagnoses=[])
    sweep = Sweep.model_construct(set={}, kind="run", state="done")
    assert "20%" in extended(plain, sweep, summary, {"budget.share": 0.15}, stored).why_nothing
    assert "up to 10%" in extended(plain, sweep, summary, {"budget.share": 0.3}, stored).adds
    by_count = extended(plain, sweep, summary, {"confirm.runs": 20}, stored)
    assert by_count.vetting.plan.trial_steps == stored.trial_steps == 80
    assert "lifts the default budget" in by_count.adds


def test_an_extension_does_not_get_the_time_limit_again(tiny):
    cost = Cost(trials=20, steps=500, search_trials=16, search_steps=300, seconds=61)
    summary = Summary.model_construct(cost=cost, diagnoses=[])
    sweep = Sweep.model_construct(set={"budget.time": "1m"}, kind="run", state="done")
    problems = extended(tiny, sweep, summary, {"budget.trials": 30}).vetting.problems
    assert "all of its time limit" in problems["budget.time"]
    raised = extended(tiny, sweep, summary, {"budget.time": "2m"})
    assert not (raised.vetting.problems or raised.why_nothing)
