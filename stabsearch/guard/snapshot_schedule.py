"""When a snapshot is taken, and which are old enough to be trusted."""

import sys

from stabsearch.guard import ranks
from stabsearch.guard.history import REPEAT_STEPS, History
from stabsearch.guard.rules import Rules
from stabsearch.guard.snapshots import Snapshot, Snapshots
from stabsearch.guard.state import saved_rules

# A snapshot is trusted once the job has stayed sound this many steps beyond it.
TRUST_STEPS = 10
# Snapshots are a fiftieth of the job so far apart, within these bounds.
SHORTEST, LONGEST, PARTS = 25, 500, 50


class SnapshotSchedule:
    def __init__(
        self, snapshots: Snapshots, every: int | None, rules: Rules, history: History
    ) -> None:
        self._snapshots = snapshots
        self._every = every
        self._rules = rules
        self._history = history
        self._trust_steps = min(TRUST_STEPS, every or TRUST_STEPS)
        self.due = 0
        self._is_announced = False
        self._is_failing_to_write = False

    def take_first(self, step: int, rates: list[float]) -> None:
        self._is_announced = False
        self._snapshots.drop_after(step - 1)
        self.take(step, rates)
        if not self._is_failing_to_write:  # what cannot be read back is refused now
            self._snapshots.load(self._snapshots.kept[-1])

    def announce(self) -> None:
        """Say once what the snapshots take. Call it after a step, when the optimizer has state."""
        if self._is_announced:
            return
        self._is_announced = True
        self._snapshots.plan()
        self._snapshots.require_room()
        if ranks.is_first():
            room = self._snapshots.describe()
            print(f"stabsearch: rewinding is on, with {room}.", file=sys.stderr)

    def take(self, step: int, rates: list[float]) -> None:
        """Take a snapshot, with the rules' memory and the scheduled `rates`, and plan the next."""
        trained = self._history.trained(step)
        every = self._every or min(max(trained // PARTS, SHORTEST), LONGEST)
        reach = max(REPEAT_STEPS, 8 * every)
        notes = {"monitor": saved_rules(self._rules.detector), "rates": rates}
        spared = self._last_before(self._rules.review.sliding_since) or self.before_the_rise(step)
        problem = self._snapshots.take(step, trained, notes, reach=reach, spared=spared)
        if problem and not self._is_failing_to_write:
            self._rules.warn(f"a snapshot could not be written, and the job goes on: {problem}")
        self._is_failing_to_write = problem is not None
        if self._history.rewinds:  # another bad batch may be near
            every = min(every, max(TRUST_STEPS, step - self._history.rewinds[-1].step))
        self.due = step + every

    def see_rewind(self, step: int, to_step: int) -> None:
        self._snapshots.drop_after(to_step)
        self.due = step + self._trust_steps

    def trusted(self, first_bad: int) -> list[Snapshot]:
        """Return those that are well before `first_bad`, or else the oldest that is before it."""
        kept = [each for each in self._snapshots.kept if each.step < first_bad]
        return [each for each in kept if first_bad - each.step > self._trust_steps] or kept[:1]

    def before_the_rise(self, step: int) -> Snapshot | None:
        """Return the last before a recent rise that was only warned of, and has not come back."""
        risen = self._rules.detector.risen
        if risen is None or step - risen.since > REPEAT_STEPS:
            return None
        return self._last_before(risen.since)

    def _last_before(self, first_bad: int | None) -> Snapshot | None:
        trusted = self.trusted(first_bad) if first_bad else []
        return trusted[-1] if trusted else None
