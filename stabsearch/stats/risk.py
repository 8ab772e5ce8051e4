"""What a count of failures proves."""

from scipy.special import betaincinv


def risk_upper_95(failures: int, runs: int) -> float:
    """The one-sided Clopper-Pearson bound: the risk is under this, at 95% confidence."""
    return 1.0 if failures >= runs else float(betaincinv(failures + 1, runs - failures, 0.95))
