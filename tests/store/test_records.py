import json
import shutil

import pytest
from manual import ROOT
from synthetic import learns, trial

import stabsearch as ss
from experiments.faults.kills import stored
from stabsearch.store.format_1 import migrated_record
from stabsearch.store.journal import Journal
from stabsearch.store.records import record_of, trial_of
from stabsearch.store.upgrade import upgraded_journal

SWEEP = ROOT / "tests/compat/release_0_1/sweep"
OLD = stored(SWEEP)[0]


def test_a_record_keeps_its_facts_through_json():
    original = trial(0.1, learns(where="0.weight", loss_scale_collapsed=True, ended_early=True))
    record = json.loads(json.dumps(record_of(original)))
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
    result = trial_of(0, migrated_record(OLD | {"result": OLD["result"] | changes})).result
    assert (result.where, result.loss_scale_collapsed) == (where, collapsed)


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in ROOT.glob("tests/compat/release_0_[12]/**/study.log")),
    ids=lambda folder: str(folder.relative_to(ROOT / "tests/compat")),
)
def test_a_folder_of_format_1_says_the_same_once_it_is_rewritten(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "sweep")
    older, report = Journal(folder, writable=False), ss.load(copy).to_dict()
    assert (copy / "study.log").read_bytes() == (folder / "study.log").read_bytes()
    journal = upgraded_journal(copy)
    assert (older.format, journal.format) == (1, 2)
    assert all("findings" not in record["result"] for record in stored(copy).values())
    assert list(map(record_of, journal.trials)) == list(map(record_of, older.trials))
    assert ss.load(copy).to_dict() == report
    recommended = [answer.conclusion.recommended["lr"] for answer in journal.answers]
    assert recommended == ([report["recommended"]["lr"]] if report["recommended"] else [])
