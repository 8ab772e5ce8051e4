"""Whether a loss that has jumped high is broken, judged against how the job went before."""

from dataclasses import dataclass
from enum import Enum, auto

from stabsearch.judging.alarm import ceiling_over
from stabsearch.judging.policy import JUDGING, LONG_JOB
from stabsearch.judging.rise import Jump, Rise


class Verdict(Enum):
    # It is flat up there.
    BROKEN = auto()
    # It is learning, or only noisy.
    HARMLESS = auto()
    UNDECIDED = auto()


@dataclass(frozen=True, kw_only=True)
class JumpRule:
    start: float
    # Whether `start` is known to be the loss of an untrained model.
    starts_untrained: bool
    first_step: int
    last_step: int
    # How long the loss first took to halve, and the height of its recent swings.
    fall_steps: int
    swing: float
    may_rise: bool

    def collapsed_above(self, base: float) -> float:
        """Return the level above which a jump that stays is taken for a break."""
        top = max(self.start, base)
        if self.may_rise:
            return ceiling_over(top)
        bars = [_far_above(top)]
        if base >= 0:
            bars += [ceiling_over(base), LONG_JOB.small_loss_factor * top]
        if 0 <= base < self.start / 2:
            bars.append(max((self.start + base) / 2, min(_far_above(base), base + 3)))
            if self.starts_untrained:
                bars.append(base + LONG_JOB.lost_share * (self.start - base))
        return min(bars)

    def find(self, rise: Rise) -> Jump | None:
        """Return the rise's jump, if it went high, and from a steady loss."""
        if rise.level <= self.collapsed_above(rise.base):
            return None
        jump = rise.jump()
        return jump if jump and self._follows_a_steady_loss(rise, jump) else None

    def judge(self, rise: Rise, jump: Jump, *, ended: bool) -> Verdict:
        if len(rise.steps) - jump.arrived < rise.readings_needed:
            return Verdict.UNDECIDED
        ceiling = ceiling_over(max(self.start, rise.base))
        blown_up = rise.level > ceiling
        held = self.last_step - rise.steps[jump.arrived]
        patience = self._patience(rise, blown_up=blown_up, ended=ended)
        if held < patience:
            return Verdict.UNDECIDED

        low, spread = rise.spread_since(jump.arrived)
        # A first reading or two may have been low by luck.
        luck = 1 if rise.calm_readings >= LONG_JOB.level_readings else JUDGING.blow_up_factor
        if spread > LONG_JOB.steady_share and low < luck * ceiling:
            is_early = blown_up and held < LONG_JOB.patience_steps
            return Verdict.UNDECIDED if is_early else Verdict.HARMLESS

        # A loss that has blown up is not let go, however it falls.
        if_falling = Verdict.UNDECIDED if blown_up else Verdict.HARMLESS
        fall, error = rise.fall_since(jump.arrived)
        if fall - error > LONG_JOB.healing_share:
            return if_falling
        if fall < LONG_JOB.flat_share and fall + 2 * error < LONG_JOB.healing_share:
            return Verdict.BROKEN
        if not ended and held < 3 * max(patience, LONG_JOB.patience_steps):
            return Verdict.UNDECIDED
        return if_falling if fall > max(LONG_JOB.flat_share, 2 * error) else Verdict.BROKEN

    def _patience(self, rise: Rise, *, blown_up: bool, ended: bool) -> int:
        """Return the steps that a jump is given to start healing: the higher, the fewer."""
        if rise.level > _far_above(max(self.start, rise.base)):
            if ended:
                return 0
            is_urgent = blown_up and not self.may_rise
            return JUDGING.patience - 1 if is_urgent else LONG_JOB.patience_steps
        if ended:
            return max(LONG_JOB.final_patience_steps, self.fall_steps)
        return max(LONG_JOB.patience_steps, 2 * self.fall_steps)

    def _follows_a_steady_loss(self, rise: Rise, jump: Jump) -> bool:
        # A loss that wanders, as a critic's does, may jump as well.
        if not rise.is_clear or self.swing > LONG_JOB.swing_share * rise.height:
            return False
        if rise.calm_readings < 3 and rise.steps[0] - self.first_step > LONG_JOB.abrupt_steps:
            return False
        if rise.is_abrupt(jump):
            return True
        calm_steps = rise.last_calm_step - self.first_step
        return rise.base >= 0 and calm_steps >= 5 * LONG_JOB.jump_steps


def _far_above(level: float) -> float:
    return level + abs(level) + 1.5
