"""One named loss of a log, on its way to the detector."""

import math
from statistics import median

from stabsearch.judging.alarm import Alarm, ceiling_over
from stabsearch.judging.detector import Detector, Expectation, Patience
from stabsearch.judging.policy import LONG_JOB
from stabsearch.logs.events import Event
from stabsearch.logs.running_sum import RunningSum, is_named_as_a_sum
from stabsearch.logs.text import BAR

# No vocabulary is larger, so no guess has a higher perplexity.
_VOCABULARY = 1e6
# How many losses of one name are judged at one step.
_MAX_TURNS = 16


class Curve:
    def __init__(
        self,
        name: str,
        expected: Expectation | None,
        *,
        is_trial: bool,
        earlier: "Curve | None" = None,
    ) -> None:
        """Begin a curve. `earlier` is the run before, where the step counter has started again."""
        self._earlier: Detector | None = earlier._detector if earlier else None
        self._name = name
        self._expected = expected
        self._is_trial = is_trial
        # A trial that diverges must never be explained away.
        self._sum = RunningSum(name) if is_named_as_a_sum(name) or not is_trial else None
        self._partial: tuple[float, float, bool] | None = None
        self._climbed = False
        # The second loss at each step, and the third, may be of other runs that share the log.
        self._later: list[Curve] = []
        self._turn = 0
        self._start()

    def _start(self) -> None:
        self._detector: Detector = Detector(
            patience=Patience.TRIAL if self._is_trial else Patience.JOB,
            expected=self._expected,
            may_rise="+" in self._name,
        )
        self._step: int | None = None
        self._count: int | None = None

    @property
    def is_a_sum(self) -> bool:
        return bool(self._sum and self._sum.found)

    def is_far_from(self, loss: float, count: int | None) -> bool:
        """Whether a counter that starts again here begins a new run, and not just an epoch."""
        if self.is_a_sum or not (recent := self._detector.recent):
            return False
        noise = self._detector.noise
        levels = (median(recent[-5:]), recent[-1])
        is_at_start = 4 * (count or 0) <= self._detector.last_step
        is_higher = loss > max(self._detector.bar, levels[0] + 4 * noise)
        if is_at_start and is_higher and not self._detector.rise:
            return True  # as one run, it would be taken for a rise
        is_first_restart = self._step == self._count
        is_untrained = math.isclose(loss, self._detector.start, rel_tol=0.25)
        if is_at_start and is_first_restart and is_untrained and self._detector.finish():
            return True  # a run that has collapsed is about where the next one begins
        return all(
            abs(loss - level) > max(min(abs(level), abs(loss)) / 2, 4 * noise) for level in levels
        )

    def see(self, step: int, event: Event) -> Alarm | None:
        """Judge the event's loss, and rewrite it where it is a running sum."""
        is_placed = event.step is not None
        if event.loss is None:
            return None
        if is_placed and self._step is not None and step <= self._step:
            return self._see_later_turn(step, event) if step == self._step else None
        self._turn = 0
        if self._sum and event.count is not None:
            was_a_sum = self._sum.found
            event.loss = self._sum.read(step, event.count, event.loss)
            if self._sum.found != was_a_sum:
                self._start()
                self._partial = None
                self._climbed = True
        if event.loss is None:
            return None
        self._drop_partial_average(step, event.loss)
        self._step = step
        self._count = event.count
        detector = self._detector
        detector.counts_steps = is_placed
        detector.may_rise |= event.has_reward
        if event.has_perplexity:
            detector.worse_than_chance = math.log(_VOCABULARY)
        return detector.see_step(step, event.loss)

    def _see_later_turn(self, step: int, event: Event) -> Alarm | None:
        """Judge a further loss at one step as another run's, except in a trial or a redrawn bar."""
        if self._is_trial or self._turn == _MAX_TURNS or BAR.search(event.text):
            return None
        if self._turn == len(self._later):
            self._later.append(Curve(self._name, None, is_trial=False))
        self._turn += 1
        return self._later[self._turn - 1].see(step, event)

    def rescale(self, factor: float) -> None:
        self._later = []
        self._turn = 0
        detector = self._detector
        detector.recent = [loss * factor for loss in detector.recent]
        detector.start *= factor
        detector.noise *= factor
        detector.base *= factor
        detector.bar *= factor
        detector.rise = None
        detector.risen = None
        self._sum = None

    def finish(self) -> Alarm | None:
        alarm = self._detector.finish()
        return alarm or next(filter(None, map(Curve.finish, self._later)), None)

    def concerns(self, *, ended: bool) -> dict[str, str]:
        found = self._detector.concerns(ended=ended)
        for curve in self._later:
            found = curve._detector.concerns(ended=ended) | found
        if self._climbed and not is_named_as_a_sum(self._name):
            found["sum"] = (
                f"{self._name} began by growing in proportion to the steps, as a running sum or "
                "an average from 0 does. If it is neither, the loss has climbed"
            )
        if (earlier := self._earlier) and self._stays_above(earlier):
            found["restart"] = (
                f"the loss went from {earlier.base:.3g} to {self._detector.base:.3g} where the "
                "step counter started again, and is not falling"
            )
        if self._partial and ended:
            first, second, is_likely = self._partial
            if not (is_likely and self._detector.base < second / 2):
                found["first"] = (
                    f"the first loss, {first:.3g}, was taken for a partial average. If it is not "
                    f"one, the loss rose to {second:.3g} at once"
                )
        return found

    def _stays_above(self, earlier: Detector) -> bool:
        """Whether the loss stays above the run before, as it does if that run has collapsed."""
        detector = self._detector
        if not detector.recent or (level := median(detector.recent[-5:])) <= earlier.bar:
            return False
        if level < (earlier.start + earlier.base) / 2:
            return False  # a run that collapses loses most of what it had learnt
        least_fall = min((detector.start - earlier.base) / 10, 3 * detector.noise)
        has_fallen = detector.start - level > least_fall
        has_had_time = detector.last_step - detector.first_step >= LONG_JOB.patience_steps
        return not has_fallen and (has_had_time or level > 2 * abs(earlier.start))

    def _drop_partial_average(self, step: int, loss: float) -> None:
        """Drop a first loss that is a partial average, as `running_loss / 100` is at step 1."""
        detector = self._detector
        if detector.readings != 1 or detector.first_step > 1 or self._expected or self._partial:
            return
        first = detector.recent[0]
        gap = step - detector.first_step
        is_blown_up = self._is_trial and loss > ceiling_over(first)
        if gap >= 5 and 0 < 3 * first < loss < 2 * gap * first and not is_blown_up:
            self._partial = first, loss, loss > gap * first / 4
            self._detector = Detector(patience=detector.patience, may_rise=detector.may_rise)
