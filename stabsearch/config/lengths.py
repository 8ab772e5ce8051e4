"""The default budget, and the lengths that follow from a budget where the config sets none."""

import math

# The default budget is this share of the job, or else the steps that a sound answer needs.
DEFAULT_SHARE = 0.1
SOUND_STEPS = 2000
# One cell never needs more than this many jobs.
MOST_JOBS = 1.5
# But for a job shorter than a usual trial that would buy no run that shows anything.
STEPS_FOR_A_TINY_JOB = 500
# Each further value to compare adds this share.
FURTHER_VALUE_SHARE = 0.2
# A slow start, or explaining and fixing failures, may add this many times the default budget.
MOST_ON_TOP = 4.0
# At most this many values of an axis are compared with the first choice.
MOST_RIVALS = 4
# An answer takes about this many runs past the warmup, or this many of the shortest trials.
LONG_RUNS, SHORT_TRIALS = 6, 20
# A sweep of a script starts it about this many times.
USUAL_RUNS = 16
# A rescue may spend this many times the steps to the break, which count as at least this many.
RESCUE_RUNS, SHORTEST_BREAK = 10, 60

# A trial takes this share of the budget, within these bounds.
TRIAL_SHARE = 0.04
SHORTEST_TRIAL, USUAL_TRIAL = 10, 100
# Without a budget, a trial is lengthened for its warmup up to this many times.
LONGEST_TRIAL = 3
# A trial is past its warmup at this many times its length, and a longer run at this many.
TRIAL_PAST_WARMUP, RUN_PAST_WARMUP = 2.0, 1.15
# A confirming run takes this share of the budget, and up to this many trials' length.
CONFIRM_SHARE, CONFIRM_TRIALS = 0.1, 10
# As many are run as fit in this share. They may take the second to reach the warmup's end.
CONFIRMATION_SHARE, REAL_WARMUP_SHARE = 0.15, 0.3
# The default warmup is this share of the budget, and at most this share of the job.
WARMUP_SHARE, LONGEST_WARMUP = 0.1, 0.02
# With this many steps to spend, a quarter of that warmup is mapped beside it.
STEPS_FOR_TWO_WARMUPS = 4000
# A run is evaluated on this many held-out batches for each of its steps, and this many samples.
HELD_OUT_SHARE, MIN_HELD_OUT = 0.2, 64


def rounded(steps: float) -> int:
    """Round down to two digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(steps, 1))) - 1)
    return max(1, int(steps // unit * unit))


def needed_steps(
    job_steps: int, further_values: int = 0, *, fixed_warmup: int = 0, shortest: int = 0
) -> float:
    """What a sound answer costs.

    Args:
        job_steps: The job's length.
        further_values: The values that are to be compared with the first choice.
        fixed_warmup: The length of a warmup that cannot be shortened.
        shortest: The shortest run that can be judged.
    """
    past_warmup = LONG_RUNS * RUN_PAST_WARMUP * fixed_warmup
    most = MOST_JOBS * job_steps if job_steps >= USUAL_TRIAL else STEPS_FOR_A_TINY_JOB
    one_cell = min(most, max(SOUND_STEPS, past_warmup, SHORT_TRIALS * shortest))
    return one_cell * (1 + FURTHER_VALUE_SHARE * further_values)


def trial_steps(budget_steps: float, job_steps: int) -> int:
    steps = min(USUAL_TRIAL, max(SHORTEST_TRIAL, rounded(TRIAL_SHARE * budget_steps)))
    return max(5, min(steps, job_steps))


def confirm_steps(budget_steps: float, job_steps: int, runs: int) -> int:
    """More runs must be shorter."""
    share = min(CONFIRM_SHARE, REAL_WARMUP_SHARE / max(runs, 1))
    steps = max(SHORTEST_TRIAL, rounded(share * budget_steps))
    return min(steps, CONFIRM_TRIALS * USUAL_TRIAL, job_steps)


def warmups(budget_steps: float, job_steps: int) -> list[int]:
    longest = rounded(min(WARMUP_SHARE * budget_steps, LONGEST_WARMUP * job_steps))
    return [longest // 4, longest] if budget_steps >= STEPS_FOR_TWO_WARMUPS else [longest]
