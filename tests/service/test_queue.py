import sqlite3
from contextlib import closing

import pytest

from stabsearch.core.errors import StabsearchError
from stabsearch.service.models import Submission
from stabsearch.service.queue import FORMAT, Queue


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


@pytest.mark.parametrize(
    ("state", "has_new_trials", "is_taken_back"),
    [("done", False, True), ("done", True, False), ("cancelled", True, True)],
)
def test_a_refused_extension_is_taken_back_unless_trials_would_be_lost(
    tmp_path, state, has_new_trials, is_taken_back
):
    with closing(Queue(tmp_path, 5)) as queue:
        id = queue.add(Submission(workload="a"), {"budget.trials": 3}, None).id
        queue.start(id, ["4"])
        assert not queue.take_back_extension(id, "edited", has_new_trials=False)
        queue.folder(id).mkdir(parents=True)
        (report := queue.folder(id) / "report.json").write_text("before")
        if state == "done":
            queue.finish(id, "recommended", 0)
        else:
            queue.cancel(id)
        before = queue.get(id)
        queue.extend(id, {"budget.trials": 9})
        queue.start(id, ["7"])
        report.write_text("after")

    with closing(Queue(tmp_path, 5)) as queue:  # the next server's
        queue.start(id, ["7"])
        assert (
            queue.take_back_extension(id, "edited", has_new_trials=has_new_trials) == is_taken_back
        )
        assert report.read_text() == ("after" if has_new_trials else "before")
        if is_taken_back:
            assert queue.get(id) == before.model_copy(update={"extension_refused": "edited"})
            assert queue.extend(id, {}).extension_refused is None


def test_a_folder_in_a_newer_format_is_refused_and_left_as_it_is(server):
    (data := server.folder / "data").mkdir()
    Queue(data, 5).close()
    with closing(sqlite3.connect(data / "queue.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (FORMAT,)
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = {path: path.read_bytes() for path in data.iterdir()}
    serve = ("serve", "--workload", "tiny=tiny.yaml", "--data", "data", "--port", "0")
    process = server.popen(*serve, env={"STABSEARCH_TOKEN": ""})
    assert "Upgrade stabsearch" in process.communicate(timeout=120)[1]
    assert process.returncode == 2
    assert {path: path.read_bytes() for path in data.iterdir()} == before


def test_a_damaged_file_is_left_as_it_is(tmp_path):
    (tmp_path / "queue.sqlite").write_text("notes " * 100)
    with pytest.raises(StabsearchError, match="cannot be opened"):
        Queue(tmp_path, 5)
    assert (tmp_path / "queue.sqlite").read_text() == "notes " * 100
