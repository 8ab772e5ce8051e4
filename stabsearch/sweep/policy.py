"""The numbers by which the planner spends its budget. Distances are in octaves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanningPolicy:
    # What a run costs is only known afterwards, so this much of the budget is planned for.
    usable: float = 0.98
    # The most that the passes after a run cost, in steps, beside its evaluation.
    extra_steps: int = 8
    # Explanations come out of the default budget up to this share of it.
    explaining_share: float = 0.05
    # Within the user's own budget, a config that fails has a share of the rest kept for its fixes:
    # in a sweep, and in a check.
    fix_share: float = 0.35
    check_fix_share: float = 0.65

    # The share of the budget for the short trials: of one cell, and of several.
    search_share: float = 0.15
    wide_search_share: float = 0.25
    # They get this many times as much while none has learnt.
    ladder_allowance: float = 1.4
    # This many seeds run for this many steps each, in at most this share of the budget.
    screened_seeds: int = 12
    screening_steps: int = 3
    screening_share: float = 0.05

    # A race is as long as lets this many runs be paid for, and has between these many.
    race_runs: float = 4.0
    fewest_race_runs: int = 3
    most_race_runs: int = 9
    # Its rates are this far apart. It ends when runs lie this far to each side of the best rate.
    rate_gap: float = 1.4
    clearance: float = 0.6
    # An earlier race is carried on, unless a new one could be this many times as long.
    worthwhile_length: float = 1.25
    # No rate is recommended from a race shorter than this, or than this share of the job.
    shortest_race: int = 60
    shortest_race_share: float = 0.1
    # While nothing learns, rates this much lower and higher are tried, then runs this much longer.
    start_gap: float = 2.5
    longer: int = 3
    # With `scale`, the small sizes take this share of what the search has left.
    small_sizes_share: float = 0.4

    # Cells are compared this far below the best rate. Limits further apart than this move it.
    comparison_depth: float = 0.3
    unlike_limits: float = 1.0
    # In ranking cells by their short trials, an octave of limit is worth this share of the ranks.
    limit_weight: float = 0.15
    # A run that looks for the limit has this chance of failing. There are at most this many.
    limit_risk: float = 0.45
    most_limit_runs: int = 4

    # A rate that is turned down backs off by this factor, in at most this many attempts.
    back_off: float = 2.5
    most_attempts: int = 4
    # A config that fails runs on this many seeds: where it failed in a trial's length, and later.
    counted_seeds: int = 10
    counted_long_seeds: int = 4
    recount_share: float = 0.08
    # A config runs this many short trials: first within a budget, and alone without confirmation.
    short_seeds: int = 3
    # A fix must cure the seeds that failed, up to this many.
    retried_seeds: int = 3


PLANNING = PlanningPolicy()
