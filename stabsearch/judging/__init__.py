"""Whether a run failed, and how well it learnt. Plain numbers in, verdicts out."""
