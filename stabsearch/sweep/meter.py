"""Count a sweep's steps and time, and tell whoever is watching."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stabsearch.config.plan import Plan
from stabsearch.core.progress import OnProgress, Progress
from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.executors.base import Executor

if TYPE_CHECKING:  # it needs SciPy, and the workers start before that is imported
    from stabsearch.mapping.evidence import History

JUDGING_REST = 30
# The service sets this, so that `budget.time` counts the earlier commands in the folder too.
WHOLE_TIME_VARIABLE = "STABSEARCH_TIME_IS_TOTAL"


class Meter:
    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        watchers: Sequence[OnProgress],
        trials: int,
        earlier_seconds: float = 0.0,
    ) -> None:
        """The folder already holds `trials`, and `earlier_seconds` of the time budget are spent."""
        self.time_limit = (plan.budget_seconds or math.inf) - earlier_seconds
        self._plan = plan
        self._executor = executor
        self._watchers = watchers
        self._trials = trials
        self._began = time.monotonic()
        self._training_seconds = 0.0
        self._stage = "Starting"
        self._steps = self._forecast = self._running_steps = 0
        self._history: History | None = None
        self._failures = 0
        self._pruned = 0
        self._judge_after = 0.0

    def follow(self, history: "History") -> None:
        self._history = history

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def begin(self, stage: str, steps_left: int | None = None) -> None:
        """It is shown once it runs something: a resumed sweep finds most of its stages stored."""
        self._stage = stage
        if steps_left is not None:
            self._forecast = self._steps + steps_left

    def expect(self, spec: TrialSpec) -> None:
        self._running_steps += spec.steps
        self.report()

    def count(self, spec: TrialSpec, result: TrialResult) -> None:
        self._running_steps -= spec.steps
        self._trials += spec.kind.is_trial
        if spec.kind is not Kind.PREFLIGHT:
            self._steps += result.steps
            self._training_seconds += result.seconds

    def discount(self, spec: TrialSpec) -> None:
        """The run that was just counted adds no trial to the folder."""
        self._trials -= spec.kind.is_trial

    def _count_failures(self) -> None:
        """Every trial is judged again for it, so a large sweep does that seldom."""
        if self._history and (began := time.monotonic()) >= self._judge_after:
            failures = self._history.evidence.failures
            self._failures = len(failures)
            self._pruned = sum(trial.result.outcome.failed for trial in failures)
            self._judge_after = time.monotonic() + JUDGING_REST * (time.monotonic() - began)

    def report(self) -> None:
        self._count_failures()
        steps = self._steps + self._executor.steps_in_flight
        total = max(self._forecast, self._steps + self._running_steps, steps)
        left = None
        if self._steps >= self._plan.trial_steps:
            left = (total - steps) * self._training_seconds / self._steps / self._executor.slots
            left = max(0.0, min(left, self.time_limit - self.seconds))
        progress = Progress(
            stage=self._stage,
            trials=self._trials,
            failures=self._failures,
            pruned=self._pruned,
            steps=steps,
            total_steps=total,
            seconds_left=left,
        )
        for watcher in self._watchers:
            watcher(progress)
