import resource
import signal
from datetime import UTC, datetime

import optuna
import pytest
from executors.support import spec

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialResult
from stabsearch.store.journal import Journal, last_ending
from stabsearch.store.journal_file import JournalFile


def add(journal, seed):
    result = TrialResult(steps=50, curves={"loss": [1 / (step + 1) for step in range(50)]})
    journal.finish(journal.start(spec(seed=seed)), result)


def seeds(folder):
    return [trial.spec.seed for trial in Journal(folder, writable=False).trials]


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path, writable=True)
    add(journal, 1)
    return journal


def test_a_journal_cut_anywhere_keeps_its_whole_records_and_carries_on(journal, tmp_path):
    add(journal, 2)
    path = tmp_path / "study.log"
    whole = path.read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in sorted({0, *(end - back for end in ends for back in (0, 1, 30))}):
        path.write_bytes(whole[:cut])
        kept = [1, 2][: whole[:cut].rpartition(b"\n")[0].count(b'"record"')]
        add(Journal(tmp_path, writable=True), 3)
        assert seeds(tmp_path) == [*kept, 3]


@pytest.mark.parametrize("tail", [b'{"op_co', b'{"op_co\n', b"\0" * 512, b"\n\n", b"\r\n"])
def test_what_a_power_cut_or_an_editor_leaves_at_the_end_is_dropped(journal, tmp_path, tail):
    with (tmp_path / "study.log").open("ab") as file:
        file.write(tail)
    add(Journal(tmp_path, writable=True), 2)
    assert seeds(tmp_path) == [1, 2]


def test_damage_further_up_is_refused_and_left_as_it_is(journal, tmp_path):
    path = tmp_path / "study.log"
    path.write_bytes(damaged := path.read_bytes().replace(b'"record"', b'"rec'))
    with pytest.raises(StabsearchError, match="is damaged"):
        Journal(tmp_path, writable=True)
    assert path.read_bytes() == damaged


def test_a_disk_that_fills_and_clears_under_one_driver_leaves_it_readable(journal, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (tmp_path / "study.log").stat().st_size + 1500
    with pytest.raises(OSError, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
            add(journal, 2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    add(journal, 3)
    assert seeds(tmp_path) == [1, 3]


def test_ctrl_c_waits_until_a_result_is_stored(journal, tmp_path, monkeypatch):
    number, append = journal.start(spec(seed=2)), JournalFile.append_logs

    def interrupted(file, logs):
        signal.raise_signal(signal.SIGINT)
        append(file, logs)

    monkeypatch.setattr(JournalFile, "append_logs", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        journal.finish(number, TrialResult(curves={"loss": [1.0]}))
    signal.signal(signal.SIGINT, usual)
    assert seeds(tmp_path) == [trial.spec.seed for trial in journal.trials] == [1, 2]


def test_the_last_ending_is_found_among_times_with_and_without_a_zone():
    trials = [optuna.trial.create_trial(value=0.0) for _ in range(2)]
    trials[0].datetime_complete = latest = datetime(2026, 3, 9, tzinfo=UTC)
    trials[1].datetime_complete = datetime(2026, 3, 1)
    assert datetime.fromisoformat(last_ending(trials)) == latest
