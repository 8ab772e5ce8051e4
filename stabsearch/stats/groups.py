"""Whether groups of numbers differ by more than chance."""

from collections.abc import Sequence

from scipy.stats import kruskal


def differ(groups: Sequence[Sequence[float]], significance: float) -> bool:
    if len(groups) < 2 or len({value for group in groups for value in group}) < 2:
        return False
    return bool(kruskal(*groups).pvalue < significance)
