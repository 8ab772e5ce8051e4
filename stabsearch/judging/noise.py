"""A loss's noise. Without NumPy, whose import `inspect` and `watch` would wait for."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median


def noise_of(losses: Sequence[float], fewest: int = 5) -> float:
    """Return the standard deviation, read from neighbouring steps so that trends drop out."""
    if len(losses) < fewest:
        return 0.0
    jumps = [later - earlier for earlier, later in pairwise(losses)]
    trend = median(jumps)
    return 1.05 * median([abs(jump - trend) for jump in jumps])
