"""The guard's state, as checkpoints hold it."""

import io
import json

import pytest
import torch
from guard.small_job import make, train

import stabsearch as ss
from stabsearch.judging.detector import Detector


def test_a_resumed_guard_remembers_the_progress_that_was_lost():
    before, after, checkpoint = ss.Guard(), ss.Guard(), io.BytesIO()
    for step in range(100):
        before.step(0.1 + 2 * 0.9**step)
    torch.save(before.state_dict(), checkpoint)
    after.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    with pytest.raises(ss.TrainingBroke, match=r"stayed up\. It began at step 101"):
        for _ in range(300):
            after.step(2.1)


# As users' checkpoints hold it. Never edit it: add one for each new format.
FORMAT_1 = """{"format": 1, "steps": 43, "rules": {
"first": 2.1, "recent": [0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 2.1, 2.1, 2.1], "blown_steps": 0,
"blown_since": null, "opening": [2.1, 1.7, 1.38], "steps": [34, 35, 36, 37, 38, 39, 40, 41, 42, 43],
"first_step": 1, "may_rise": false, "due_loss": 0.0, "best": 0.1, "fall_steps": 13,
"overflow_since": null, "overflows": 0, "high_since": 41, "high_readings": 3, "high_count": 3,
"high": [2.1, 2.1, 2.1], "stride": 1}}"""


def test_a_state_of_the_first_release_still_loads():
    guard = ss.Guard()
    guard.load_state_dict(json.loads(FORMAT_1))
    rules = guard.state_dict()["rules"]
    assert (rules["start"], rules["base"], rules["rise"]["steps"]) == (2.1, 0.1, [41, 42, 43])
    with pytest.raises(ss.TrainingBroke, match=r"step 241: .* It began at step 41"):
        for _ in range(300):
            guard.step(2.1)


FORMAT_2 = """{"format": 2, "steps": 332, "rules": {"may_rise": false, "readings": 288,
"first_step": 1, "last_step": 332, "recent": [1.2, 1.2, 1.2, 1.2, 2.0, 2.0], "start": 2.3,
"base": 1.2, "noise": 0.0, "bar": 1.32, "fall_steps": 46, "rise": {"base": 1.2, "noise": 0.0,
"calm_readings": 20, "bar": 1.32, "last_calm_step": 330, "last_calm_loss": 1.2, "score": 2,
"readings": 2, "stride": 1, "steps": [331, 332], "losses": [2.0, 2.0]}, "risen": {"base": 0.4,
"bar": 0.44, "level": 1.2, "since": 101, "until": 305}, "swing": [305, 0.8], "exploded": null,
"zeros": null, "fell_to_zero": false}, "overflows": {"since": null, "count": 0},
"warnings": ["the loss rose from 0.4 at step 101 to 1.2, and has not come back"],
"rewinding": {"rewinds": [{"step": 45, "to_step": 0, "first_bad_step": 45, "steps_lost": 45,
"reason": "the loss is NaN", "lr_factor": 0.5, "lr_cap": null}], "tries": 2, "lr_factor": 0.5,
"lr_caps": [], "lr_ceilings": [], "held_rates": [0.1],
"gradient_peaks": [{"0/grad": 0.7}, 2.3, 330],
"name": "4dbaeed3", "snapshots": [[0, 0], [330, 285]]}}"""


def test_a_state_in_format_2_loads_whole():
    """It holds the fields of several dataclasses, so renaming one would change the format."""
    model, optimizer = make()
    guard = ss.Guard(model, optimizer, rewind=True)
    guard.load_state_dict(json.loads(FORMAT_2))
    state = guard.state_dict()
    del state["review"], state["rules"]["recoveries"]
    assert state == json.loads(FORMAT_2) | {"format": 3}
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    train(model, optimizer, guard, steps=1)
    assert rates == [0.005]


def test_a_rise_that_format_2_had_warned_of_is_not_warned_of_again():
    guard = ss.Guard()
    guard.load_state_dict(json.loads(FORMAT_2))
    for _ in range(100):
        guard.step(1.2)
    assert guard.warnings == json.loads(FORMAT_2)["warnings"]


FORMAT_3 = """{"format": 3, "steps": 332, "rules": {"may_rise": false, "readings": 288,
"first_step": 1, "last_step": 332, "recent": [1.2, 1.2, 1.2, 1.2, 2.0, 2.0], "start": 2.3,
"base": 1.2, "noise": 0.0, "bar": 1.32, "fall_steps": 46, "rise": null, "risen": {"base": 0.4,
"bar": 0.44, "level": 1.2, "since": 101, "until": 305}, "swing": [305, 0.8], "exploded": null,
"zeros": null, "fell_to_zero": false, "recoveries": {"count": 0, "highest": 0.0, "longest": 0,
"since": 101, "level": 1.2, "checked_at": 305, "checked_level": 1.2, "is_falling": false,
"is_overdue": true, "last_high_step": null, "blew_up_at": null}}, "overflows": {"since": null,
"count": 0}, "warnings": [], "rewinding": null, "review": {"looks": [{"step": 314, "loss": 1.2,
"variation": 0.1, "weight_norm": 9.0, "rate": 0.1}], "held_rate": 0.1, "learnt": {"step": 54,
"loss": 0.4, "variation": 1.5, "weight_norm": 8.0, "rate": 0.1}, "since": 101,
"variation_before": 1.5, "is_settled": false, "grows_with_output": false, "cause": null,
"rate_climbed": false, "has_narrowed": true, "is_large": true, "flat_jump_at": null,
"stuck": {"step": 314, "loss": 1.2, "variation": 0.1, "weight_norm": 9.0, "rate": 0.1}}}"""


def test_a_state_in_format_3_loads_whole():
    guard = ss.Guard()
    guard.load_state_dict(json.loads(FORMAT_3))
    assert guard.state_dict() == json.loads(FORMAT_3)


def test_the_state_holds_all_that_the_rules_remember():
    """But for a sweep's thresholds, and what only a trial or a log can show."""
    unsaved = vars(Detector()).keys() - ss.Guard().state_dict()["rules"].keys()
    assert unsaved == {
        "patience",
        "is_loss",
        "expected",
        "behind",
        "counts_steps",
        "worse_than_chance",
    }


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"format": 4}, "in format 4, .* Upgrade"),
        ({}, "not a state"),
        (None, "not a state"),
        ({"format": 1, "steps": 3, "rules": {"first": 1.0}}, "not a state"),
    ],
)
def test_a_state_that_cannot_be_read_is_refused_and_changes_nothing(state, words):
    guard = ss.Guard()
    with pytest.raises(ss.StabsearchError, match=words):
        guard.load_state_dict(state)
    assert guard.state_dict() == ss.Guard().state_dict()
