import json

import pytest
from manual import ROOT
from synthetic import learns, trial

from experiments.faults.kills import stored
from stabsearch.store.records import record_of, trial_of

SWEEP = ROOT / "tests/compat/release_0_1/sweep"
OLD = stored(SWEEP)[0]


def test_a_record_keeps_its_facts_under_the_keys_of_format_1():
    original = trial(0.1, learns(where="0.weight", loss_scale_collapsed=True, ended_early=True))
    record = json.loads(json.dumps(record_of(original)))
    assert {part: record[part].keys() for part in record} == {
        part: OLD[part].keys() for part in OLD
    }
    again = trial_of(0, record)
    assert (again.spec, again.result) == (original.spec, original.result)


@pytest.mark.parametrize(
    ("phase", "detail", "where", "collapsed"),
    [
        ("init", "NaN in 2.bias", "2.bias", False),
        ("backward", "NaN or Inf in the gradient of 0.weight", "0.weight", False),
        ("buffer", "NaN or Inf in scale.running_var", "scale.running_var", False),
        (None, "the loss scale collapsed: every update overflows", None, True),
        (None, "healthy, but too slow to learn in this many steps", None, False),
    ],
)
def test_facts_that_release_0_1_kept_as_text_become_fields(phase, detail, where, collapsed):
    changes = {"phase": phase, "detail": detail, "skipped_updates": 31 * (phase is None)}
    result = trial_of(0, OLD | {"result": OLD["result"] | changes}).result
    assert (result.where, result.loss_scale_collapsed) == (where, collapsed)
