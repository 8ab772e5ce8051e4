"""A few snapshots of a job, within a stated amount of memory or disk."""

import math
import os
import pickle
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.guard import ranks
from stabsearch.guard.job_state import JobState
from stabsearch.guard.memory import memory_limit
from stabsearch.guard.model_state import Contents
from stabsearch.guard.snapshot_folder import SnapshotFolder, new_name

MAX_SNAPSHOTS = 4
# Frozen weights are copied once, up to this many bytes or the size of a snapshot.
ORIGINALS_BYTES = 1e9


@dataclass(kw_only=True)
class Snapshot:
    # The guard's count, which a rewind does not turn back, and the steps that the weights have had.
    step: int
    trained: int
    # None while it is on disk.
    contents: Contents | None = None


class Snapshots:
    """Every rank must make the same calls, and then keeps snapshots of the same steps."""

    def __init__(self, folder: str | Path | None, gigabytes: float | None) -> None:
        self._path = None if folder is None else Path(folder).absolute()
        self._folder: SnapshotFolder | None = None
        self._bytes = None if gigabytes is None else gigabytes * 1e9
        # Tells this job's files from others' in the same folder.
        self.name: str | None = None
        self.kept: list[Snapshot] = []
        self._room = MAX_SNAPSHOTS
        self._size = 0
        self._allowed = 0.0

    def start(self, job: JobState, device: torch.device | None) -> None:
        """Take over those of a checkpoint's snapshots that every rank still has."""
        if self._path and self._path.is_file():
            raise StabsearchError(f"{self._path} is a file: give another snapshot_dir.")
        self._job = job
        self._device = device
        resumed = self.name
        self.name = ranks.gather(new_name(resumed), device)[0]
        self.release()
        if self._path:
            self._folder = SnapshotFolder(self._path, self.name)
            here = {s.step for s in self.kept if resumed and self._folder.inherit(resumed, s.step)}
        else:
            here = {each.step for each in self.kept if each.contents}
        self._keep_only(here)
        if self._folder:
            self._folder.delete_stale()
        if self._bytes is None:
            self._bytes = self._default_bytes()
        self.plan()
        self.require_room()
        job.models.keep_originals(min(max(ORIGINALS_BYTES, self._size), self._spare_memory()))

    def plan(self) -> None:
        """Work out what a snapshot now holds, and how many fit."""
        self._job.models.survey()
        found = ranks.gather((self._job.size(), self._bytes or 0.0), self._device)
        self._size = max(size for size, _ in found)
        self._allowed = min(allowed for _, allowed in found)
        self._room = min(MAX_SNAPSHOTS, int(self._allowed // max(self._size, 1)))
        if not self._path:
            self._job.models.limit_originals(self._spare_memory())

    def require_room(self) -> None:
        if self._room < 2:
            raise StabsearchError(f"Rewinding needs two snapshots of {self._shortage()}.")

    def describe(self) -> str:
        place = f"in {self._path}" if self._path else "in memory"
        return f"up to {self._room} snapshots of {math.ceil(self._size / 1e6):,} MB {place}"

    def take(
        self, step: int, trained: int, notes: Contents, *, reach: int, spared: Snapshot | None
    ) -> str | None:
        """Take a snapshot, or return why it could not be. Call `plan` first.

        One is kept that is over `reach` steps old, and so is `spared` where there is room.
        """
        if not self._room:
            return f"they have grown to {self._shortage()}"
        spare = None
        while len(self.kept) >= self._room:
            spare = self._drop(self._least_useful(trained, reach, spared))
        snapshot = Snapshot(step=step, trained=trained)
        self.kept.append(snapshot)
        problem = None
        try:
            contents = self._job.copy(spare) | notes
            if self._folder:
                self._folder.write(step, contents)
            else:
                snapshot.contents = contents
        except Exception as error:  # a full disk, no memory, or a state that cannot be pickled
            problem = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        problem = ranks.first_reason(problem, self._device)
        if problem is None:
            return None
        self._drop(snapshot)
        if self._path:
            return f"{problem}. Make room in {self._path}, or give another snapshot_dir"
        return problem

    def load(self, snapshot: Snapshot) -> Contents:
        if not self._folder:
            assert snapshot.contents
            return snapshot.contents
        try:
            return self._folder.read(snapshot.step)
        except pickle.UnpicklingError as error:
            raise StabsearchError(
                "The optimizer's, the scheduler's or a module's state holds objects that "
                "torch.load does not trust. Allow them with torch.serialization.add_safe_globals, "
                "or leave out snapshot_dir."
            ) from error

    def drop_unusable(self) -> str | None:
        """Drop those that are unreadable or lack a tensor that has changed, and name the tensor."""
        self._job.models.survey()
        lost = {}
        for snapshot in self.kept:
            with suppress(OSError, RuntimeError, StabsearchError):  # its file has gone, or is cut
                lost[snapshot.step] = self._job.models.first_lost(self.load(snapshot))
        self._keep_only({step for step, name in lost.items() if name is None})
        return ranks.first_reason(next(filter(None, lost.values()), None), self._device)

    def drop_after(self, step: int) -> None:
        for snapshot in [each for each in self.kept if each.step > step]:
            self._drop(snapshot)

    def note_checkpoint(self) -> None:
        if self._folder:
            self._folder.note_checkpoint()

    def release(self) -> None:
        if self._folder:
            self._folder.release()

    def finish(self) -> None:
        self.drop_after(-1)
        if self._folder:
            self._folder.finish()

    def _keep_only(self, steps: set[int]) -> None:
        everywhere = set.intersection(*ranks.gather(steps, self._device))
        for snapshot in [each for each in self.kept if each.step not in everywhere]:
            self._drop(snapshot)

    def _least_useful(self, trained: int, reach: int, spared: Snapshot | None) -> Snapshot:
        """Choose one to drop so that ages stay spread by ratio: a slow collapse is seen late."""
        ages = [trained - each.trained for each in self.kept]
        middle = [at for at in range(1, len(ages) - 1) if self.kept[at] is not spared]
        if not middle or (ages[1] > reach and self.kept[0] is not spared):
            return self.kept[0]
        return self.kept[min(middle, key=lambda at: ages[at - 1] / max(ages[at + 1], 1))]

    def _drop(self, snapshot: Snapshot) -> Contents | None:
        self.kept = [each for each in self.kept if each is not snapshot]
        if self._folder:
            self._folder.delete(snapshot.step)
        return snapshot.contents

    def _shortage(self) -> str:
        elsewhere = "" if self._path else ", or give snapshot_dir to keep them on disk"
        return (
            f"{self._size / 1e9:.3g} GB each, and may use {self._allowed / 1e9:.3g} GB. "
            f"Raise snapshot_gb{elsewhere}"
        )

    def _spare_memory(self) -> float:
        return _default_memory() if self._path else self._allowed - self._room * self._size

    def _default_bytes(self) -> float:
        if not self._path:
            return _default_memory()
        existing = next(each for each in (self._path, *self._path.parents) if each.exists())
        # A resumed job's snapshots are already on the disk, and make way for its new ones.
        inherited = len(self.kept) * self._job.size()
        return shutil.disk_usage(existing).free / 2 / ranks.world_size() + inherited


def _default_memory() -> float:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks.world_size(), 8)))
    return memory_limit() / 4 / ranks_here
