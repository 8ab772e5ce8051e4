"""A script gets the audit and the diagnoses that need no data set."""

import pytest

pytestmark = pytest.mark.slow


def cause_of(scripts, fault, flags=""):
    report = scripts.sweep("check", fault, f"--fault {fault} --steps 400 {flags}")
    assert report["baseline"]["verdict"] == "no_go" and report["exit_code"] == 1
    return report["diagnoses"][0], report


def line_of(scripts, text):
    lines = (scripts.folder / "train.py").read_text().splitlines()
    return f"train.py:{next(n for n, line in enumerate(lines, 1) if text in line)}:"


@pytest.mark.parametrize(
    ("fault", "flags", "phase", "text"),
    [
        ("log", "--optimizer closure", "forward", "the planted NaN"),
        ("sqrt", "", "backward", "the planted gradient"),
    ],
)
def test_a_nan_is_traced_to_its_line(scripts, fault, flags, phase, text):
    found, report = cause_of(scripts, fault, flags)
    assert (found["cause"], found["phase"], found["step"]) == ("unsafe_operation", phase, 1)
    assert found["evidence"]["source"].startswith(line_of(scripts, text))
    assert report["status"] == "no_stable_setting"


def test_a_bad_batch_is_named_by_its_step(scripts):
    found, _ = cause_of(scripts, "batch", "--at 7")
    assert (found["cause"], found["step"], found["phase"]) == ("bad_batch", 7, "input")
    assert "without that step the same trial was stable" in found["advice"]


def test_an_overflow_is_cured_by_bf16(scripts):
    found, report = cause_of(scripts, "overflow", "--precision fp16")
    assert found["cause"] == "overflow"
    assert found["evidence"]["source"].startswith(line_of(scripts, ".square()"))
    assert report["baseline"]["fixes"][0]["change"] == {"precision": "bf16-mixed"}


@pytest.mark.parametrize(
    ("fault", "weight"), [("left_out", "head.weight"), ("detach", "first.weight")]
)
def test_weights_that_get_no_update_are_named(scripts, fault, weight):
    found, _ = cause_of(scripts, fault)
    assert (found["cause"], found["where"]) == ("untrained_weights", weight)


def test_a_schedule_that_is_spent_early_is_found(scripts):
    found, _ = cause_of(scripts, "short_schedule", "--schedule hand")
    assert found["cause"] == "bad_schedule" and 35 <= found["step"] <= 40


def test_a_model_that_ignores_its_input_is_found(scripts):
    found, _ = cause_of(scripts, "blind")
    assert found["cause"] == "not_learning" and "ignores its input" in found["finding"]
