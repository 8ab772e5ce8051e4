"""Keep the executor's slots filled, for as long as the time budget lasts."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from stabsearch.config.plan import Plan
from stabsearch.core.attachment import Libraries
from stabsearch.core.errors import UnlikeTrials
from stabsearch.core.trial import Kind, Outcome, TrialResult, TrialSpec
from stabsearch.executors.base import Executor
from stabsearch.executors.devices import device_kind
from stabsearch.store.records import Spent
from stabsearch.sweep.budget import Budget
from stabsearch.sweep.meter import Meter

POLL_SECONDS = 0.2
# A run that is killed is started again on the same seed, until it is plainly the cause itself.
MAX_KILLS = 3


class OutOfTime(Exception):
    """The time budget is spent."""


class Pool:
    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        meter: Meter,
        on_opened: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        self.plan = plan
        self._executor = executor
        self.meter = meter
        self._on_opened = on_opened
        self.budget = Budget(plan.scale)
        self.running: dict[int, TrialSpec] = {}
        self._kills = Counter[int]()
        # That of the trials which the folder already holds.
        self.device = ""
        # It is told what would be lost if this process were killed now.
        self.on_spending: Callable[[Spent], None] = lambda spent: None
        self._lost = Spent()
        # What one run of a script imported, so that no later run on any worker has to.
        self._libraries: Libraries | None = None

    @property
    def spent(self) -> Spent:
        """The time so far, and the work of runs that were killed or have not ended."""
        steps = self._executor.steps_in_flight
        prices = [self.budget.prices.of_step(spec.settings.cell) for spec in self.running.values()]
        cost = steps * fmean(prices or [0])
        return self._lost + Spent(seconds=self.meter.seconds, steps=steps, cost=cost)

    @property
    def slots(self) -> int:
        return self._executor.slots

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self.slots

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        self.running[ticket] = spec
        self.meter.expect(spec)
        self._executor.submit(ticket, self._with_libraries(spec))

    def _with_libraries(self, spec: TrialSpec) -> TrialSpec:
        return replace(spec, libraries=self._libraries) if self._libraries else spec

    def collect(self) -> dict[int, TrialResult]:
        """Blocks until something ends."""
        results: dict[int, TrialResult] = {}
        while not results:
            if self.meter.seconds > self.meter.time_limit:
                raise OutOfTime
            for finished in self._executor.collect(POLL_SECONDS):
                ticket = finished.ticket
                result = finished.result
                self._kills[ticket] += result.killed
                if result.killed and self._kills[ticket] < MAX_KILLS:
                    self._start_again(ticket, result)
                    continue
                spec = self.running.pop(ticket)
                results[ticket] = result
                del self._kills[ticket]
                self.refuse_other_device(result.device)
                if self._on_opened:
                    self._on_opened(result.opened_files)
                self._libraries = self._libraries or result.libraries
                result.opened_files = {}
                result.libraries = None
                self._refuse_short_script(spec, result)
                self.meter.count(spec, result)
            self.meter.report()
            self.on_spending(self.spent)
        return results

    def _start_again(self, ticket: int, killed: TrialResult) -> None:
        spec = self.running[ticket]
        cost = self.budget.prices.of_run(spec, killed)
        self._lost += Spent(steps=killed.steps, cost=cost)
        self.budget.lose(cost)
        self._executor.submit(ticket, self._with_libraries(spec))

    def run_uncounted(self, spec: TrialSpec) -> TrialResult:
        """Run it while nothing else runs. It is neither stored nor charged."""
        self.submit(0, spec)
        result = self.collect()[0]
        self.meter.discount(spec)
        return result

    def refuse_other_device(self, now: str) -> None:
        if self.device and now and device_kind(self.device) != device_kind(now):
            raise UnlikeTrials(
                f"This folder holds trials from {self.device}, and these would run on {now}. "
                "Limits differ between devices: use another --out.",
                change=f"its trials ran on {self.device}, and new ones would run on {now}",
            )

    def _refuse_short_script(self, spec: TrialSpec, result: TrialResult) -> None:
        """A script may end before a long run does, but one shorter than a trial proves nothing."""
        needed = min(spec.steps, self.plan.trial_length(spec.settings.cell))
        if result.ended_early and result.steps < needed and spec.kind is not Kind.PREFLIGHT:
            result.outcome = Outcome.ERROR
            result.detail = f"The script ended after {result.steps} steps, and {needed} are needed."
