import sqlite3
from contextlib import closing

import pytest

from stabsearch.core.errors import StabsearchError
from stabsearch.service.models import Submission
from stabsearch.service.queue import Queue


def test_a_cancelled_sweep_stays_cancelled(tmp_path):
    with closing(Queue(tmp_path, 5)) as queue:
        waiting, running = (queue.add(Submission(workload="a"), {}, None).id for _ in range(2))
        queue.start(running, [])
        queue.cancel(waiting)
        queue.cancel(running)
        assert queue.start(waiting, []) is None
        queue.finish(running, "recommended", 0)
        queue.put_back(running)
        assert [queue.get(id).state for id in (waiting, running)] == ["cancelled"] * 2


def test_a_newer_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(StabsearchError, match="Upgrade"):
        Queue(tmp_path, 5)


def test_a_damaged_file_is_left_as_it_is(tmp_path):
    (tmp_path / "queue.sqlite").write_text("notes " * 100)
    with pytest.raises(StabsearchError, match="cannot be opened"):
        Queue(tmp_path, 5)
    assert (tmp_path / "queue.sqlite").read_text() == "notes " * 100
