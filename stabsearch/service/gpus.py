"""Hand out this machine's GPUs."""

import math
from collections import Counter
from collections.abc import Sequence

from stabsearch.config.schema import Config
from stabsearch.core.errors import StabsearchError
from stabsearch.core.words import counted
from stabsearch.executors.devices import too_few_gpus
from stabsearch.executors.ray.resources import is_private


def on_cluster(config: Config) -> bool:
    """Whether the sweep runs on a Ray cluster, which hands out its own GPUs."""
    return config.executor == "ray" and not is_private(config.ray)


class GpuPool:
    def __init__(self, names: Sequence[str], sweeps_each: int) -> None:
        self.names = list(dict.fromkeys(names))
        self._sweeps_each = sweeps_each
        self._users = Counter[str]()

    @property
    def capacity(self) -> int:
        return len(self.names) * self._sweeps_each

    def needed(self, config: Config) -> int:
        """One GPU for each rank of each worker, as far as the machine has them for whole trials."""
        if config.device == "cpu" or on_cluster(config):
            return 0
        if ":" in config.device:
            return 1
        each = config.ray.gpus if config.executor == "ray" and config.ray.gpus is not None else 1
        ranks = config.ranks or 1
        count = len(self.names)
        if 0 < count < ranks * each:
            raise too_few_gpus(count, math.ceil(ranks * each))
        return min(math.ceil((config.workers or 1) * ranks * each), count - count % ranks)

    def find(self, config: Config) -> list[str] | None:
        """The GPUs for a sweep, least used first, or None if it has to wait."""
        count = self.needed(config)
        candidates = self.names
        if count and ":" in config.device:
            index = int(config.device.partition(":")[2])
            candidates = self.names[index : index + 1]
            if not candidates:
                raise StabsearchError(
                    f"device is {config.device}, and the service sees "
                    f"{counted(len(self.names), 'GPU')}. Correct the workload's config."
                )
        free = [name for name in candidates if self._users[name] < self._sweeps_each]
        return sorted(free, key=self._users.__getitem__)[:count] if len(free) >= count else None

    def take(self, names: Sequence[str]) -> None:
        self._users.update(names)

    def give_back(self, names: Sequence[str]) -> None:
        self._users.subtract(names)
