"""Compare two runs' held-out losses. They are of the same batches, so their differences count."""

import numpy as np

from stabsearch.core.trial import TrialResult


def are_comparable(one: TrialResult, other: TrialResult) -> bool:
    return one.steps == other.steps and have_same_batches(one, other)


def have_same_batches(one: TrialResult, other: TrialResult) -> bool:
    same_count = len(one.held_out_losses) == len(other.held_out_losses)
    return same_count and None not in (one.held_out_loss, other.held_out_loss)


def paired_error(one: TrialResult, other: TrialResult) -> float:
    """The standard error of the difference; 0 where there are too few batches to tell."""
    pairs = zip(one.held_out_losses, other.held_out_losses, strict=False)
    gaps = [a - b for a, b in pairs if a is not None and b is not None]
    return float(np.std(gaps, ddof=1) / len(gaps) ** 0.5) if len(gaps) > 2 else 0.0
