"""The numbers by which a setting is chosen, given its margin, and confirmed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConfirmationPolicy:
    # The shortlist has this many promising cells, and this many quicker variants of the first.
    promising_cells: int = 3
    quick_cells: int = 2
    # In ranking them, an octave of limit is worth this share of the ranks in learning.
    limit_weight: float = 0.15
    # Candidates are compared over this many trial lengths, at least this many octaves down.
    tryout_length: int = 3
    tryout_depth: float = 1.3
    max_tryout_rates: int = 8
    # The factor between tryouts' rates, and by which a candidate that is turned down backs off.
    rate_step: float = 2.5
    # A listed rate may be tried up to this factor above the safe one.
    near_safe: float = 1.25
    # A job of this many times their length takes its rate from the forecast.
    long_job: int = 8
    # A cell gets only some of the attempts while others wait: its trouble may not be the rate.
    max_attempts: int = 4
    attempts_per_cell: int = 2

    # Each round of longer runs tries a rate at each risk: failures place the limit, and are short.
    probe_risks: tuple[float, ...] = (0.45, 0.2)
    # There are two rounds where the confirmation has this many runs, and more until one survives.
    runs_for_two_rounds: int = 6
    max_rounds: int = 4

    # Short trials of a baseline: at first, and once one fails, so that its failure comes as a rate.
    first_seeds: int = 3
    counted_seeds: int = 10
    counted_long_seeds: int = 4
    # The factor between the rates that a baseline is set beside, and the most of them.
    contrast_step: float = 4.0
    max_lower_rates: int = 8
    max_higher_rates: int = 3
    # Weights that moved less than this, as an RMS, have come to no harm.
    idle_movement: float = 1e-4
    # Seeds on which a fix must also survive a higher rate, to show that it keeps a margin.
    margin_runs: int = 3
    # Short trials that a fix must pass before its confirmation, and the most of those for an axis.
    screening_runs: int = 8
    max_fix_confirmations: int = 4


CONFIRMATION = ConfirmationPolicy()


@dataclass(frozen=True)
class PlanningPolicy:
    """For a sweep under `budget.share`. `config/lengths.py` has the lengths of its runs."""

    # What a run costs is only known afterwards, so this much of the share is planned for.
    usable: float = 0.98
    # The most that the passes after a run cost, in steps, beside its evaluation.
    extra_steps: int = 8
    # The search gets this many times its part of the budget while no run has learnt.
    ladder_allowance: float = 1.4
    # Its part once a check's config has failed.
    brief_search_share: float = 0.12
    # The part for comparing cells, and the most that one run on the real schedule may take.
    comparison_share: float = 0.15
    real_run_share: float = 0.55
    # The part for more seeds of a config that has failed.
    recount_share: float = 0.08
    # The runs that it usually takes to find a failure's cause.
    replays: int = 3
    # And those for its first fixes, which a sweep keeps back if they take no more than this part.
    fix_runs: int = 3
    fix_share: float = 0.25

    # Longer miniatures are as long as lets this many be run, and at least this many trial lengths.
    long_runs: float = 5.0
    least_length: int = 2
    # Octaves between the rates of a ladder, and the most added at a trial's length or the job's.
    rung: float = 1.25
    short_rungs: int = 3
    real_length_rungs: int = 6
    # The variance of the best rate counts this many times that of the limit.
    best_rate_weight: float = 1.5
    # The chances of failing at which a run may look for the limit.
    probe_risks: tuple[float, ...] = (0.5, 0.3, 0.15)
    # A run is priced as if what is left paid for no more than this many.
    last_runs: float = 1.5
    # No run is worth less than this fall in a variance, and there are at most this many rounds.
    least_gain: float = 0.002
    max_rounds: int = 14

    # With `scale`, a small size runs at most this many times the job's steps: however little its
    # steps cost, they take time. The target's miniatures may take this part of the budget.
    most_jobs_of_a_size: float = 2.5
    target_share: float = 0.2
    # The smallest size shows how the limit falls with length. In the others it counts this much.
    larger_limit_weight: float = 0.2
    # The target is run at this many times its rate, and at this many times less if that does worse.
    target_above: float = 2.0
    target_below: float = 4.0

    # The least that says anything: trials, and longer miniatures or runs of the real length.
    least_trials: int = 7
    least_long_runs: int = 4
    least_real_length_runs: int = 4
    least_rungs_of_a_size: int = 2


PLANNING = PlanningPolicy()
