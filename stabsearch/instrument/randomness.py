"""The random state that a trial depends on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed formats a stack trace for each kind of absent device, which is slow.
    (torch if torch.cuda.device_count() else torch.default_generator).manual_seed(seed)


def seed_of_rank(seed: int, rank: int) -> int:
    """Derive a rank's seed. `seed + rank` would be the seed of another run's rank 0."""
    return (seed + rank * 0x9E3779B1) % 2**32 if rank else seed


@contextmanager
def borrowed_randomness(seed: int) -> Iterator[None]:
    """Run a block under its own seed, then put the outer random state back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=in_use, device_type="cuda"):
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
