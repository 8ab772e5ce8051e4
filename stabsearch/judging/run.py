"""A finished trial, with the reading by which it is compared."""

from dataclasses import dataclass

from stabsearch.core.trial import Trial
from stabsearch.judging.curves import Reading
from stabsearch.judging.policy import JUDGING


@dataclass(frozen=True, eq=False)
class Run:
    trial: Trial
    reading: Reading

    @property
    def gain(self) -> float | None:
        return self.trial.result.input_gain

    def is_gentler_than(self, other: "Run") -> bool:
        """The other's rate is higher or its weights went further, so it is not merely slower."""
        own = self.trial
        harsher = other.trial
        mine, theirs = own.result.movement, harsher.result.movement
        alike = own.cell.params == harsher.cell.params
        lower_rate = alike and JUDGING.clear_ratio * own.lr <= harsher.lr
        if mine is None or theirs is None:
            return lower_rate
        return JUDGING.clear_ratio * mine < theirs or (lower_rate and mine < 2 * theirs)
