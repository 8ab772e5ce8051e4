"""The queue, in SQLite. Each change is one transaction, on disk before it is answered."""

import json
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError, refuse_newer_format
from stabsearch.core.progress import Progress
from stabsearch.service.models import Overrides, Page, Refusal, State, Submission, Sweep
from stabsearch.store.folder import PROGRESS, WORKER_LOG

# The format of the whole data folder. It is stored as the database's `user_version`.
FORMAT = 1
CANCELLED_CODE = 130
_FILE = "queue.sqlite"
_ANSWER = "answer"
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS sweeps (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, turn INTEGER NOT NULL UNIQUE,
    key TEXT UNIQUE, request TEXT NOT NULL,
    name TEXT NOT NULL, workload TEXT NOT NULL, kind TEXT NOT NULL, overrides TEXT NOT NULL,
    state TEXT NOT NULL, submitted TEXT NOT NULL, started TEXT, ended TEXT,
    gpus TEXT NOT NULL DEFAULT '', answer TEXT, exit_code INTEGER, error TEXT
);
-- For each sweep that was extended: its columns from before, and why that was refused, if it was.
CREATE TABLE IF NOT EXISTS extensions (id TEXT PRIMARY KEY, earlier TEXT NOT NULL, refusal TEXT);
CREATE INDEX IF NOT EXISTS by_state ON sweeps (state, turn);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SELECT = """
SELECT *, CASE state WHEN 'queued' THEN (
    SELECT count(*) FROM sweeps AS ahead WHERE ahead.state = 'queued' AND ahead.turn <= sweeps.turn
) END AS position, (
    SELECT refusal FROM extensions WHERE extensions.id = sweeps.id
) AS extension_refused FROM sweeps
"""
_CHANGED_BY_EXTENSION = (
    *("state", "overrides", "started", "ended", "gpus"),
    *("answer", "exit_code", "error"),
)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()  # SQLite refuses half a surrogate pair


def _copy_whole(source: str, target: str) -> None:
    draft = Path(target).with_name(".draft")
    shutil.copy2(source, draft)
    draft.replace(target)


def check_format(data: Path) -> None:
    """Refuse a data folder that this release cannot read. Nothing in it is written."""
    if not (data / _FILE).is_file():
        return
    with _opening(data / _FILE), closing(sqlite3.connect(data / _FILE)) as db:
        (stored,) = db.execute("PRAGMA user_version").fetchone()
    refuse_newer_format(data, stored, FORMAT)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise StabsearchError(
            f"{path} cannot be opened ({error}). Restore it from a copy, or use another --data."
        ) from None


class Queue:
    def __init__(self, data: Path, most_waiting: int) -> None:
        self._data = data
        self._most_waiting = most_waiting
        self._lock = threading.RLock()
        check_format(data)
        with _opening(data / _FILE):
            self._db = sqlite3.connect(data / _FILE, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        self._db.row_factory = sqlite3.Row
        with self._transaction():  # whatever ran when the last server ended keeps its turn
            self._db.execute(
                "UPDATE sweeps SET state = 'queued', gpus = '' WHERE state = 'running'"
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def folder(self, id: str) -> Path:
        return self._data / "sweeps" / id

    def earlier_folder(self, id: str) -> Path:
        """A copy of a finished sweep, for as long as its extension has not finished."""
        return self._data / "earlier" / id

    def log_path(self, id: str) -> Path:
        return self._data / "logs" / f"{id}.log"

    def get(self, id: str) -> Sweep:
        rows = self._select("WHERE id = ?", id)
        if not rows:
            raise Refusal(404, f"There is no sweep '{id}'.")
        return self._sweep(rows[0])

    def page(self, size: int, cursor: int | None, state: State | None) -> Page:
        rows = self._select(
            "WHERE number < ? AND state = coalesce(?, state) ORDER BY number DESC LIMIT ?",
            *(cursor or 2**63 - 1, state, size + 1),
        )
        more = rows[size - 1]["number"] if len(rows) > size else None
        return Page(sweeps=[self._sweep(row) for row in rows[:size]], next=more)

    def waiting(self) -> list[Sweep]:
        return [self._sweep(row) for row in self._select("WHERE state = 'queued' ORDER BY turn")]

    def repeated(self, submission: Submission, key: str | None) -> Sweep | None:
        """The sweep that an earlier request with this idempotency key made."""
        rows = self._select("WHERE key = ?", key)
        if rows and Submission(**json.loads(rows[0]["request"])) != submission:
            raise Refusal(409, "That Idempotency-Key was used for another request. Use a new one.")
        return self._sweep(rows[0]) if rows else None

    def add(self, submission: Submission, overrides: Overrides, key: str | None) -> Sweep:
        with self._transaction():
            if earlier := self.repeated(submission, key):
                return earlier
            id = secrets.token_hex(6)
            fields = {
                **submission.model_dump(exclude={"set", "within"}),
                "id": id,
                "turn": self._next_turn(),
                "key": key,
                "request": json.dumps(submission.model_dump()),
                "overrides": json.dumps(overrides),
                "state": "queued",
                "submitted": _now(),
            }
            self._db.execute(
                f"INSERT INTO sweeps ({', '.join(fields)}) VALUES (:{', :'.join(fields)})", fields
            )
            return self.get(id)

    def extend(self, id: str, overrides: Overrides) -> Sweep:
        with self._transaction():
            sweep = self.get(id)
            if not sweep.has_ended:
                raise Refusal(409, f"The sweep is {sweep.state}. Wait for it, or cancel it first.")
            fields: dict[str, Any] = dict.fromkeys(["ended", "answer", "exit_code", "error"])
            fields |= {"turn": self._next_turn(), "overrides": json.dumps(overrides), "gpus": ""}
            if sweep.answer and self.folder(id).is_dir():
                self._keep_answer(id, sweep.answer)
            (row,) = self._select("WHERE id = ?", id)
            earlier = json.dumps({name: row[name] for name in _CHANGED_BY_EXTENSION})
            self._db.execute("REPLACE INTO extensions VALUES (?, ?, NULL)", (id, earlier))
            self._move(id, sweep.state, "queued", **fields)
            return self.get(id)

    def take_back_extension(self, id: str, why: str, *, has_new_trials: bool) -> bool:
        """Put a running sweep back as it was before it was extended. False if that cannot be."""
        with self._transaction():
            row = self._db.execute("SELECT earlier FROM extensions WHERE id = ?", (id,)).fetchone()
            if not row or self.get(id).state != "running":
                return False
            fields = json.loads(row["earlier"])
            state = fields.pop("state")
            copy = self.earlier_folder(id)
            if state == "done":
                if has_new_trials or not copy.is_dir():
                    return False
                self._put_answer_back(id)
            self._db.execute("UPDATE extensions SET refusal = ? WHERE id = ?", (_storable(why), id))
            self._move(id, "running", state, **fields)
            if state == "done":
                shutil.rmtree(copy, ignore_errors=True)
            return True

    def _put_answer_back(self, id: str) -> None:
        shutil.copytree(
            self.earlier_folder(id),
            self.folder(id),
            ignore=shutil.ignore_patterns(_ANSWER),
            copy_function=_copy_whole,
            dirs_exist_ok=True,
        )

    def _keep_answer(self, id: str, answer: str) -> None:
        copy = self.earlier_folder(id)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self.folder(id), copy, ignore=shutil.ignore_patterns(WORKER_LOG, ".*"))
        (copy / _ANSWER).write_text(answer)  # last, so that half a copy does not count

    def cancel(self, id: str) -> Sweep:
        with self._lock:
            sweep = self.get(id)
            if sweep.state in ("done", "failed"):
                raise Refusal(409, f"The sweep has already ended: it is {sweep.state}.")
            if not sweep.has_ended:
                self._move(id, sweep.state, "cancelled", ended=_now(), exit_code=CANCELLED_CODE)
            return self.get(id)

    def start(self, id: str, gpus: list[str]) -> Sweep | None:
        """Mark a sweep as running. Return None if it was cancelled meanwhile."""
        with self._lock:
            moved = self._move(id, "queued", "running", started=_now(), gpus=",".join(gpus))
            return self.get(id) if moved else None

    def put_back(self, id: str) -> None:
        self._move(id, "running", "queued", gpus="")

    def finish(self, id: str, answer: str, exit_code: int) -> None:
        with self._lock:
            if self._move(id, "running", "done", ended=_now(), answer=answer, exit_code=exit_code):
                shutil.rmtree(self.earlier_folder(id), ignore_errors=True)

    def fail(self, id: str, error: str) -> None:
        self._move(id, "running", "failed", ended=_now(), error=_storable(error), exit_code=2)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._db:
            yield

    def _move(self, id: str, before: State, after: State, **fields: Any) -> bool:
        changes = "".join(f", {name} = :{name}" for name in fields)
        with self._transaction():
            changed = self._db.execute(
                f"UPDATE sweeps SET state = :after{changes} WHERE id = :id AND state = :before",
                {"id": id, "before": before, "after": after, **fields},
            )
            return changed.rowcount == 1

    def _next_turn(self) -> int:
        (waiting,) = self._db.execute(
            "SELECT count(*) FROM sweeps WHERE state = 'queued'"
        ).fetchone()
        if waiting >= self._most_waiting:
            raise Refusal(
                429,
                f"The queue is full: its limit is {self._most_waiting:,} waiting sweeps. "
                "Cancel one, or try again later.",
            )
        return int(self._db.execute("SELECT coalesce(max(turn), 0) + 1 FROM sweeps").fetchone()[0])

    def _select(self, clause: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(_SELECT + clause, values).fetchall()

    def _sweep(self, row: sqlite3.Row) -> Sweep:
        fields = dict(zip(row.keys(), row, strict=True))
        fields["set"] = json.loads(row["overrides"])
        fields["within"] = json.loads(row["request"]).get("within")
        fields["gpus"] = row["gpus"].split(",") if row["gpus"] else []
        fields["progress"] = self._progress(row["id"]) if row["state"] == "running" else None
        with suppress(FileNotFoundError):
            path = self.earlier_folder(row["id"]) / _ANSWER
            fields["earlier_answer"] = None if row["state"] == "done" else path.read_text()
        return Sweep.model_validate(fields)

    def _progress(self, id: str) -> Progress | None:
        try:
            return Progress(**json.loads((self.folder(id) / PROGRESS).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
