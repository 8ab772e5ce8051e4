"""The rewinds that a job has had, and whether a new break repeats the last."""

from dataclasses import dataclass

# A break that is no bad batch is a repeat within this many steps of the last rewind.
REPEAT_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class Rewind:
    """At `step` the job was put back to where it was at `to_step`."""

    step: int
    to_step: int
    first_bad_step: int
    steps_lost: int
    reason: str
    # From here on, the scheduled learning rate is held to `lr_cap` and multiplied by `lr_factor`.
    lr_factor: float
    lr_cap: float | None

    def __str__(self) -> str:
        text = (
            f"rewound from step {self.step} to step {self.to_step}, losing {self.steps_lost} "
            f"steps: {self.reason}."
        )
        if self.lr_cap is not None:
            text += f" The learning rate is capped at {self.lr_cap:.3g}."
        if self.lr_factor < 1:
            text += f" The learning rate is now {self.lr_factor:g} times the scheduled one."
        return text


class History:
    def __init__(self) -> None:
        self.rewinds: list[Rewind] = []
        # How many of the latest were in a row, each for a repeat of the break before it.
        self.tries = 0

    def trained(self, step: int) -> int:
        """Return how many steps the weights have had, at the guard's `step`."""
        return step - sum(each.steps_lost for each in self.rewinds)

    def follows_a_rewind(self, step: int) -> bool:
        return bool(self.rewinds) and step == self.rewinds[-1].step + 1

    def is_repeat(self, step: int, *, is_sudden: bool) -> bool:
        if not self.rewinds:
            return False
        if self.trained(step) <= self._furthest():
            return True
        if is_sudden:  # bad batches may come now and then, so long as the job gets further
            return False
        last = self.rewinds[-1]
        return step - last.step <= max(REPEAT_STEPS, 3 * last.steps_lost)

    def _furthest(self) -> int:
        """Return the most steps that the weights had had at any break."""
        furthest = 0
        lost = 0
        for rewind in self.rewinds:
            furthest = max(furthest, rewind.step - lost)
            lost += rewind.steps_lost
        return furthest
