"""The numbers by which the search chooses its trials, and stops. Distances are in octaves."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SearchPolicy:
    # Where limits usually lie. Adaptive optimizers take steps of about the learning rate itself.
    usual_sgd_limit: float = 0.25
    usual_adaptive_limit: float = 0.015
    # This far below the learning rates that work elsewhere, a failure is no longer their fault.
    floor_depth: int = 20
    # A failure counts as one at that floor when it is within this factor of it.
    floor_slack: float = 4.0
    # A value is tried there once it has failed often, and this factor below what works elsewhere.
    sinking_factor: float = 16.0

    # The ladder moves by this factor, and rises until its survivors span this many such moves.
    ladder_factor: float = 8.0
    widest_span: int = 3
    # While it has found no run to judge by, the search may go on for this many times as long.
    ladder_allowance: int = 3
    # A run that did not learn may have been too fast if its weights moved this far, as an RMS.
    large_movement: float = 3e-3

    # The model is fitted again once the trials have grown by this share.
    refit_growth: float = 0.06
    working_cells: int = 200
    # Candidates, in sds from a cell's limit. Higher ones would fail sooner and cost less, but
    # lucky survivors are commoner up there than a probit expects, and would lift the estimate.
    offsets: tuple[float, ...] = (-1.0, -0.6, -0.3, 0.0, 0.3)
    # The share of its steps that a failing trial is first taken to use, and any trial's overhead.
    failure_cost: float = 0.6
    overhead: float = 0.05
    # Each value of each axis must show a survivor after this many trials, or failures of its own.
    prove_after: int = 14
    many_failures: int = 4
    # Until then such a value scores this much more. Then each failure lowers its next trial.
    unproven_bonus: float = 0.2
    step_down: float = 0.4
    # A pair of values that has failed this often and never survived is given no safe rate.
    doubtful_failures: int = 3
    # A safe rate stays this factor below its cell's lowest failure.
    below_failures: float = 1.2
    # The same settings are not run again once they have given one result this often.
    max_repeats: int = 8
    # The step upwards, once the learning rate is that far above the usual limit and nothing fails.
    stride: float = 2.0

    # A map is sharp at this mean sd of its limits. Where seeds disagree widely, this share of
    # their sd will do: more trials would lift the safe rates by next to nothing.
    sharp_sd: float = 0.22
    sharp_share: float = 0.4
    min_trials: int = 10
    # The band of rates that learn well is drawn from at least this many, on one seed.
    band_rates: int = 2
    # It reaches at most this factor beyond them.
    band_reach: float = 2.0
    # A check needs its one limit only roughly: the longer runs refine it where that matters.
    check_trials: int = 7
    # A trial that meets a fault which the scan found gives the user something to replay.
    trials_to_meet_a_fault: int = 4
    # The search's share of a time budget: with confirmation still to come, and without.
    time_share: float = 0.3
    time_share_alone: float = 0.9
    # Starting the workers may have taken that share, so this many trials are run regardless.
    trials_when_late: int = 8

    def usual_trials(self, cells: int) -> int:
        """A search with no budget ends after twice as many, sharp or not."""
        return round(20 + 8 * math.sqrt(cells))


SEARCH = SearchPolicy()


@dataclass(frozen=True)
class ForecastPolicy:
    # The modelled risk that a safe rate may carry in the job, and the least factor by which it
    # stays below this quantile of the job's limit.
    accepted_risk: float = 0.05
    min_margin: float = 2.0
    margin_quantile: float = 0.3
    # A rate that is offered stays this many octaves lower still.
    room: float = 0.6
    # A failed job costs this many times the loss of a rate that is an octave too low.
    failure_regret: float = 20.0
    # The pick is one of this many rates, this many octaves apart.
    pick_steps: int = 64
    pick_step: float = 0.2
    # A change on one axis may move the limit by this sd.
    fix_sd: float = 2.0
    # A run that is only far behind may recover. The limit may then be this many octaves higher.
    recovery: float = 2.5
    # Two failures this factor apart broke at one sum of rates if their sums are this many octaves.
    sum_rates_apart: float = 4.0
    same_sum: float = 0.4
    # This share of a warmup's steps is too far below the peak to count towards a run's length.
    warmup_discount: float = 0.8
    least_span: int = 10

    # Beyond the largest small size, the limit falls below its line by this many octaves a
    # doubling, with this sd: larger models fail in ways that a small one's trials do not show.
    size_fall: float = 0.1
    size_fall_sd: float = 0.15

    # Rates are ranked when they span this ratio.
    least_ratio: float = 1.5
    # A training loss is a mean over this share of the steps, read at lengths this factor apart.
    window: float = 0.25
    length_ratio: int = 3
    # Lengths under this share of the job are extrapolated from only where there is no longer one.
    telling_share: float = 0.01
    # The training and the held-out loss disagree when their best rates are this many sds apart.
    disagreement: float = 2.0
    # Until a run has learnt, the limit is taken to be at most this far above the usual one.
    plateau_depth: float = 0.5
    # The best rate lies at least this many octaves below the limit.
    least_depth: float = 1.0
    # A rate within this factor of the best ends nearly as well.
    plateau: float = 2.0
    # Where no loss ranks the rates, the pick is this much below the highest safe one.
    unjudged_margin: float = 4.0
    # The top of the best rate's interval, in sds.
    sure_z: float = 1.645

    # A job of up to this many steps, over this many epochs, is judged at its real length.
    short_job: int = 1000
    repeating_epochs: float = 1.5
    # Otherwise the best rate's sd grows by this for each doubling of the epochs that no run made:
    # from the first in a fine-tune, and from these in a new model.
    harmless_epochs: float = 16.0
    overfitting_sd: float = 0.4
    # A fine-tune gets this share of a decay's lift, give or take the rest. Two text encoders
    # were seen to get none, and an image model all of it.
    fine_tune_lift: float = 0.5


FORECAST = ForecastPolicy()


@dataclass(frozen=True)
class TablePolicy:
    """For a table of runs, whose schedules are not known."""

    # Octaves for a doubling of the length, as means and sds.
    best_length_slope: tuple[float, float] = (-0.15, 0.2)
    limit_length_slope: tuple[float, float] = (-0.1, 0.15)
    # A size from here up counts parameters.
    least_parameters: float = 1e5
    # A run has diverged at this many times the best loss, if that is also higher by 1, or by this
    # many times the best.
    diverged_ratio: float = 1.5
    small_loss_ratio: float = 9.0
    # In octaves: the best rate's least distance from the limit, the luck of one seed, and how far
    # below them the limit is put where every run failed.
    least_depth: float = 0.6
    seed_sd: float = 0.2
    unbounded_sd: float = 1.2
    # A slope is measured from this many sizes, lengths or batch sizes.
    least_values: int = 3
    # A job this many times beyond the table is more likely a slip of units.
    far: int = 200
    max_jobs: int = 1000


TABLE = TablePolicy()


@dataclass(frozen=True)
class ComparisonPolicy:
    # The chance that noise alone passes for a fall, in the mean or in any one cell.
    false_alarms: float = 0.01
    # In octaves. Real workloads stray a little further than the model's intervals say.
    unmodelled_sd: float = 0.15
    # Where nothing failed, the highest survivor may have been this lucky.
    survivor_sd: float = 0.3
    # Two sweeps' first and best losses are the same within this share of the fall between them.
    same_losses: float = 0.1
    # Their runs are compared within this ratio of rates, and excuse at most this many octaves.
    like_rates: float = 1.5
    widest_gap: float = 1.0
    # Trials are of one length within this ratio: under a share, it follows the model's size.
    length_ratio: float = 1.3


COMPARISON = ComparisonPolicy()
