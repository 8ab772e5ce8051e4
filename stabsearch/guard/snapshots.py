"""A few snapshots of a job, within a stated amount of memory or disk."""

import math
import os
import pickle
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stabsearch.core.errors import StabsearchError
from stabsearch.guard import ranks
from stabsearch.guard.job_state import Contents, JobState

MAX_SNAPSHOTS = 4


@dataclass(kw_only=True)
class Snapshot:
    # The guard's count, which a rewind does not turn back, and the steps that the weights have had.
    step: int
    trained: int
    # None while it is on disk.
    contents: Contents | None = None


class Snapshots:
    def __init__(self, folder: str | Path | None, gigabytes: float | None) -> None:
        self._folder = None if folder is None else Path(folder).absolute()
        self._bytes = None if gigabytes is None else gigabytes * 1e9
        # Tells this job's files from others' in the same folder.
        self.name: str | None = None
        self.kept: list[Snapshot] = []
        self.room = MAX_SNAPSHOTS
        self._late_weights: dict[str, Tensor] = {}
        self._size = 0

    def plan(self, job: JobState, device: torch.device | None) -> None:
        """How many fit. Call it on every rank."""
        self.name = self.name or ranks.gather(uuid.uuid4().hex[:8], device)[0]
        if self._bytes is None:
            self._bytes = self._default_bytes()
        found = ranks.gather((job.size(), self._bytes), device)
        self._size, allowed = max(size for size, _ in found), min(each for _, each in found)
        self.room = min(MAX_SNAPSHOTS, int(allowed // max(self._size, 1)))
        if self.room < 2:
            elsewhere = "" if self._folder else ", or give snapshot_dir to keep them on disk"
            raise StabsearchError(
                f"Rewinding needs two snapshots of {self._size / 1e9:.3g} GB each, and may use "
                f"{allowed / 1e9:.3g} GB. Raise snapshot_gb{elsewhere}."
            )

    def describe(self) -> str:
        place = f"in {self._folder}" if self._folder else "in memory"
        return f"up to {self.room} snapshots of {math.ceil(self._size / 1e6):,} MB {place}"

    def take(
        self,
        job: JobState,
        step: int,
        trained: int,
        notes: Contents,
        *,
        reach: int,
        spared: Snapshot | None,
    ) -> None:
        """One is kept that is over `reach` steps old, and so is `spared` where there is room."""
        spare = None
        while len(self.kept) >= self.room:
            spare = self._drop(self._least_useful(trained, reach, spared))
        snapshot = Snapshot(step=step, trained=trained)
        self.store(snapshot, job.copy(spare) | notes)
        self.kept.append(snapshot)

    def store(self, snapshot: Snapshot, contents: Contents) -> None:
        if self._folder is None:
            snapshot.contents = contents
            return
        path = self._path(snapshot.step)
        unfinished = path.with_suffix(".part")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            torch.save(contents, unfinished)
            unfinished.replace(path)
        except (OSError, RuntimeError) as error:
            with suppress(OSError):
                unfinished.unlink()
            raise StabsearchError(
                f"A snapshot could not be written to {self._folder}: {error}. Make room there, or "
                "give another snapshot_dir."
            ) from None

    def load(self, snapshot: Snapshot) -> Contents:
        try:
            contents = snapshot.contents or torch.load(
                self._path(snapshot.step), mmap=True, weights_only=True
            )
        except pickle.UnpicklingError as error:
            raise StabsearchError(
                "The optimizer's or the scheduler's state holds objects that torch.load does not "
                "trust. Allow them with torch.serialization.add_safe_globals, or leave out "
                "snapshot_dir."
            ) from error
        return contents | {"tensors": self._late_weights | contents["tensors"]}

    def add_weights(self, weights: dict[str, Tensor]) -> None:
        """Weights that were frozen until now had these values in every snapshot."""
        known = self.load(self.kept[-1])["tensors"] if self.kept else weights
        self._late_weights |= {name: each for name, each in weights.items() if name not in known}

    def drop_after(self, step: int) -> None:
        for snapshot in [each for each in self.kept if each.step > step]:
            self._drop(snapshot)

    def resume(self, device: torch.device | None) -> None:
        """Keep those of a checkpoint's that every rank still has. Later ones are of a lost run."""
        if self._folder is None:
            self.kept = [each for each in self.kept if each.contents]
            return
        here = {each.step for each in self.kept if self._path(each.step).is_file()}
        everywhere = set.intersection(*ranks.gather(here, device))
        self.kept = [each for each in self.kept if each.step in everywhere]
        wanted = {self._path(step) for step in everywhere}
        for path in set(self._folder.glob(f"{self._stem()}*")) - wanted:
            path.unlink()

    def _least_useful(self, trained: int, reach: int, spared: Snapshot | None) -> Snapshot:
        """Ages stay spread out by ratio, since a slow collapse is recognised late."""
        ages = [trained - each.trained for each in self.kept]
        middle = [at for at in range(1, len(ages) - 1) if self.kept[at] is not spared]
        if not middle or (ages[1] > reach and self.kept[0] is not spared):
            return self.kept[0]
        return self.kept[min(middle, key=lambda at: ages[at - 1] / max(ages[at + 1], 1))]

    def _drop(self, snapshot: Snapshot) -> Contents | None:
        self.kept = [each for each in self.kept if each is not snapshot]
        if self._folder:
            self._path(snapshot.step).unlink(missing_ok=True)
        return snapshot.contents

    def _default_bytes(self) -> float:
        if self._folder:
            existing = next(each for each in (self._folder, *self._folder.parents) if each.exists())
            return shutil.disk_usage(existing).free / 2 / ranks.count()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return memory / 4 / int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks.count(), 8)))

    def _stem(self) -> str:
        return f"snapshot-{self.name}-rank{ranks.own()}of{ranks.count()}-"

    def _path(self, step: int) -> Path:
        assert self._folder
        return self._folder / f"{self._stem()}step{step}.pt"
