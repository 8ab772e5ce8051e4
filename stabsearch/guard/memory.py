"""How much memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which is empty in version 2 of cgroups.
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def memory_limit() -> int:
    """Return the machine's bytes, or a lower limit of a cgroup, as containers and SLURM set."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for name in _LIMIT_FILES.get(controller, ()):
            # SLURM limits a parent of the task's group, and a container sees its own as the root.
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((_GROUPS / controller / folder / name).read_text()))
    return min(limits)
