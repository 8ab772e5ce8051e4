"""The numbers by which runs are judged. docs/method.md and docs/guard.md explain the principles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JudgingPolicy:
    # One run. A loss has blown up when it is this many times its own size above its start.
    blow_up_factor: float = 10.0
    # It is given this many steps to start falling: to this share of its earlier level.
    patience: int = 20
    recovery_ratio: float = 0.7
    # No run was seen to come back from this many times its start.
    beyond_return: float = 1e12
    # A scale below this cannot lift any gradient into fp16's range; 31 skips pass it.
    min_loss_scale: float = 2.0**-14
    # An output has died when its spread over a batch, as a share of its size, falls this far.
    live_spread: float = 1e-3
    dead_spread: float = 1e-6
    dead_readings: int = 4

    # Runs compared. Progress is 0 at the loss of a constant guess, and 1 at the best run's.
    no_progress: float = 0.1
    # The bar is higher above a rate that learns: a search's best run is short of the best there is.
    little_progress: float = 0.2
    # A run with this much learns. One that blew up has recovered only if it gets this far.
    good_progress: float = 0.5
    # Standard errors that two losses must differ by before the difference is believed.
    significant_z: float = 3.5
    # Fewer will do for a run that was also measured to end worse than it began.
    rose_z: float = 2.5
    # Two rates, or two distances that weights moved, differ when one is this many times the other.
    clear_ratio: float = 1.4
    # A slow run may yet learn if its job moves this many times as far as a run that did.
    further_job: float = 3.0
    # A run is not compared with those that are over this many times as long.
    longest_peer: float = 1.5
    # A script that ended by itself has quit if another run of it went this many times as far.
    further_ratio: float = 1.2
    # A run uses its input when ablating that costs it this share of what its loss fell.
    input_share: float = 0.02
    # And it barely does, where that is under this share of its loss.
    slight_share: float = 0.03
    # As shares of a converged model's lead over a constant guess: a fall too small to be
    # progress, and a rise that is a collapse.
    creep_share: float = 0.01
    forgotten_share: float = 0.1
    # Weights have not moved when this share of them ended exactly where they began.
    unmoved_share: float = 0.9
    # A script's gain from its input is not known. Where none of its runs learns, one has
    # collapsed if its loss rose by this share of its start, and by at least 1.
    wrecked_share: float = 0.5
    # A run at a learning rate this many times lower than another's stands in for no training.
    untrained_ratio: float = 60.0
    # A run is degraded when a lower rate gets further by this share of the best progress.
    degraded_share: float = 0.1
    # A held-out loss must also be this share higher. Progress counts up to this multiple of it.
    held_out_share: float = 0.03
    held_out_span: float = 3.0
    # From this many runs of one setting, they are degraded together or not at all.
    pooled_runs: int = 3
    # A script's constant guess may be unknown. It is learnt first, and is at most this share of
    # the fall, so progress is then counted from the best run's first steps.
    constant_share: float = 0.7
    # A loss that ends this many times its own size below its start may have no floor, and one that
    # a higher rate takes this far has none.
    runaway_factor: float = 10.0
    floorless_factor: float = 1e4
    # A run has levelled off when its second half gained under this share of its gap to the best.
    plateau_fall: float = 0.15
    # Two such levels are one when they differ by under this share of that gap.
    plateau_tolerance: float = 0.05
    # And they show a constant guess only if their learning rates differ by this factor.
    plateau_lr_ratio: float = 1.2
    # Or the gap grows more slowly than this power of the rate, and is this share of the whole fall.
    plateau_exponent: float = 0.2
    plateau_height: float = 0.15
    # Plateaus are of one kind down to this share of the highest one's gap.
    plateau_nearness: float = 0.6
    # All runs are on one if rates this far apart end alike, above this share of the first loss.
    # A run on it whose loss spiked to this many times its start is taken to be dead.
    one_plateau_span: float = 64.0
    one_plateau_level: float = 0.5
    spike_ratio: float = 1.4
    # Nearer rates and a lower level will do where runs stop within this share of the fall.
    flat_share: float = 0.015
    flat_plateau_span: float = 6.0
    flat_plateau_level: float = 0.4

    # Quality. Runs are equals within this share of the best one's progress, or standard errors.
    equal_share: float = 0.02
    equal_z: float = 1.5
    # Held-out losses are equal within this share.
    equal_held_out: float = 0.005
    # Losses are on different scales when their starts differ by this factor between batch sizes.
    scale_ratio: float = 1.15
    # One run is faster than another when the other's steps take this many times as long.
    faster_ratio: float = 1.15

    # Trends. Training is known to diverge once attention logits pass this.
    attention_danger: float = 1e4
    # Or once the gradient norm is this many times what it was early on.
    gradient_growth: float = 1e3
    # A trend is followed for this many times the length that it was seen over.
    trend_reach: int = 10


@dataclass(frozen=True)
class LongJobPolicy:
    # A level must be held for this many readings, or for a few where it is this many deviations
    # of the noise away.
    level_readings: int = 10
    few_readings: int = 5
    clear_z: float = 8.0
    # The least that is a rise: this share of the level, and this share of the fall to it.
    rise_share: float = 0.1
    fall_share: float = 0.02
    # A rise is a jump when it took no more steps than this. Schedules and rewards move slower.
    # Unless the loss had long been calm, it must be abrupt.
    jump_steps: int = 100
    abrupt_steps: int = 10
    # A loss wanders if it has risen by this share of a jump's height within so many steps.
    swing_share: float = 0.1
    swing_steps: int = 1000
    # Steps that a jump is given to start healing: in a running job, and in one that has ended.
    patience_steps: int = 200
    final_patience_steps: int = 40
    # As shares of its height: the fall of a jump that is healing, and of one that is flat, and the
    # range of one that is steady.
    healing_share: float = 0.1
    flat_share: float = 0.02
    steady_share: float = 0.7
    # A rise's fall counts from this many steps after it began.
    settling_steps: int = 50
    # A rise has a precedent if it is at most this many times as high and long as one that ended.
    precedent_factor: float = 1.5
    # A model is as if untrained when it has lost this share of its progress.
    lost_share: float = 0.9
    # A loss far below 1 is wrecked at this many times its start.
    small_loss_factor: float = 300.0
    # Multiples of its first size that no healthy loss reaches: above zero, and below it.
    exploded_factor: float = 1e3
    bottomless_factor: float = 1e6
    # A scaler settles within this many skipped updates. Sparse logs must show several of them.
    overflow_steps: int = 30
    overflow_readings: int = 5

    # With the model in hand. Gradients are looked at once in this many steps. One has vanished at
    # this share of its first norm, and that matters in this share of the weights.
    gradient_steps: int = 25
    vanished_ratio: float = 1e-7
    vanished_share: float = 0.5
    # So it does when this share of the values that were not zero is left.
    live_share: float = 0.06
    # An output is constant when its spread over a batch, as a share of its size, falls this far,
    # and narrow at this share of its widest.
    narrow_share: float = 0.125
    dead_spread: float = 1e-5
    dead_steps: int = 20
    # A rise is costly when it takes back this share of the loss's fall.
    costly_share: float = 0.25
    # Shares of the output's variation that a rise leaves: in a sound model, in one that is worth
    # rewinding, and in a constant guess under noisy updates.
    sound_share: float = 0.75
    declined_share: float = 0.6
    noisy_guess_share: float = 0.4
    # Training caused a rise if the rate is this many times the highest at which the loss fell, or
    # if the weights' norm changed by this factor within so many steps.
    climbed_factor: float = 1.5
    weight_factor: float = 2.0
    weight_steps: int = 400
    # A loss need not fall if it rose within so many steps, and the output grew by this factor.
    early_steps: int = 300
    grown_factor: float = 1.5
    # Reasons to rewind a job that might heal: one batch left the optimizer's state this many times
    # the largest that it had been, or the learning rate is this many times the highest that held.
    jolt_factor: float = 10.0
    surge_factor: float = 3.0


JUDGING, LONG_JOB = JudgingPolicy(), LongJobPolicy()
