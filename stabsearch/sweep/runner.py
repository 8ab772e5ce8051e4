"""Run trials on the executor and store them. One that is already stored is not run again."""

import time
from collections.abc import Callable, Sequence

from optuna.samplers import BaseSampler

from stabsearch.config.plan import Plan
from stabsearch.core.errors import StabsearchError
from stabsearch.core.progress import OnProgress, Progress
from stabsearch.core.seeds import KeyPart, seed_for
from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind, Outcome, Trial, TrialResult, TrialSpec
from stabsearch.executors.base import Executor
from stabsearch.store.journal import Journal

IDENTICAL_ERRORS = 12
POLL_SECONDS = 0.2


class OutOfTime(Exception):
    """The time budget is spent."""


class Runner:
    def __init__(
        self, plan: Plan, executor: Executor, journal: Journal, watchers: Sequence[OnProgress]
    ) -> None:
        self.plan, self.journal = plan, journal
        # What decisions may rest on: the search, and the runs that this sweep has asked for so
        # far. A repeated command then decides as it did before, and finds its runs stored.
        self.trials = [trial for trial in journal.trials if trial.spec.kind.is_search]
        self.running: dict[int, TrialSpec] = {}
        self.started = time.monotonic()
        self._executor, self._watchers = executor, watchers
        self._stored = {t.spec: t for t in journal.trials if t.result.outcome.is_evidence}
        self._recent_errors: list[str] = []
        self._stage, self._steps, self._forecast, self._failures = "Starting", 0, 0, 0
        self._training_seconds = 0.0

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self._executor.slots

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def begin(self, stage: str, steps_left: int | None = None) -> None:
        self._stage = stage
        if steps_left is not None:
            self._forecast = self._steps + steps_left
        self._report()

    def spec(self, settings: Settings, kind: Kind, steps: int, *seed_key: KeyPart) -> TrialSpec:
        seed = seed_for(self.plan.seed, kind, *seed_key)
        job_steps = self.plan.job_steps
        return TrialSpec(settings=settings, seed=seed, steps=steps, job_steps=job_steps, kind=kind)

    def launch(self, spec: TrialSpec, sampler: BaseSampler | None = None) -> None:
        number = self.journal.start(spec, sampler)
        self.running[number] = spec
        self._executor.submit(number, spec)

    def wait(self) -> list[Trial]:
        """Block until a launched trial ends."""
        trials = [self.journal.finish(number, result) for number, result in self._collect()]
        self.trials += trials
        for trial in trials:
            self._failures += trial.result.outcome.failed
            self._stop_on_identical_errors(trial.result)
            if trial.result.outcome.is_evidence:
                self._stored[trial.spec] = trial
        return trials

    def run(
        self, specs: Sequence[TrialSpec], until: Callable[[Trial], bool] = lambda trial: False
    ) -> list[Trial]:
        """Run these, starting no more once one satisfies `until`."""
        specs = list(dict.fromkeys(specs))
        done = {spec: self._stored[spec] for spec in specs if spec in self._stored}
        self.trials += [trial for trial in done.values() if trial not in self.trials]
        waiting = [] if any(map(until, done.values())) else [s for s in specs if s not in done]
        while waiting or self.running:
            while waiting and self.has_free_slot:
                self.launch(waiting.pop(0))
            for trial in self.wait():
                done[trial.spec] = trial
                if until(trial):
                    waiting.clear()
        return [done[spec] for spec in specs if spec in done]

    def probe(self, specs: Sequence[TrialSpec]) -> list[TrialResult]:
        """Run what is not a trial, and so is not stored: a rehearsal, a replay."""
        results: dict[int, TrialResult] = {}
        waiting = list(enumerate(specs))
        while waiting or self.running:
            while waiting and self.has_free_slot:
                index, spec = waiting.pop(0)
                self.running[-1 - index] = spec
                self._executor.submit(-1 - index, spec)
            results.update((-1 - ticket, result) for ticket, result in self._collect())
        spent = self.journal.get("probe_steps", {})
        for index, spec in enumerate(specs):
            steps = results[index].steps + results[index].findings.get("extra_steps", 0)
            spent = {**spent, spec.kind.value: spent.get(spec.kind, 0) + steps}
        self.journal.set("probe_steps", spent)
        return [results[index] for index in range(len(specs))]

    def _collect(self) -> list[tuple[int, TrialResult]]:
        while True:
            if self.plan.budget_seconds and self.seconds > self.plan.budget_seconds:
                raise OutOfTime
            finished = self._executor.collect(POLL_SECONDS)
            for each in finished:
                spec = self.running.pop(each.ticket)
                if spec.kind is not Kind.PREFLIGHT:
                    self._refuse_short_script(spec, each.result)
                    self._steps += each.result.steps
                    self._training_seconds += each.result.seconds
            self._report()
            if finished:
                return [(each.ticket, each.result) for each in finished]

    def _report(self) -> None:
        steps = self._steps + self._executor.steps_in_flight
        total = max(
            self._forecast, self._steps + sum(s.steps for s in self.running.values()), steps
        )
        left = None
        if self._steps >= self.plan.trial_steps:
            left = (total - steps) * self._training_seconds / self._steps / self._executor.slots
            if self.plan.budget_seconds:
                left = max(0.0, min(left, self.plan.budget_seconds - self.seconds))
        progress = Progress(
            stage=self._stage,
            trials=len(self.journal.trials),
            failures=self._failures,
            steps=steps,
            total_steps=total,
            seconds_left=left,
        )
        for watcher in self._watchers:
            watcher(progress)

    def _refuse_short_script(self, spec: TrialSpec, result: TrialResult) -> None:
        """A script may end before a long run does, but one shorter than a trial proves nothing."""
        needed = min(spec.steps, self.plan.trial_length(spec.settings.cell))
        if result.findings.get("ended_early") and result.steps < needed:
            result.outcome = Outcome.ERROR
            result.detail = f"The script ended after {result.steps} steps, and {needed} are needed."

    def _stop_on_identical_errors(self, result: TrialResult) -> None:
        last_line = result.detail.rpartition("\n")[2]
        if result.outcome is not Outcome.ERROR or self._recent_errors[-1:] != [last_line]:
            self._recent_errors.clear()
        if result.outcome is Outcome.ERROR:
            self._recent_errors.append(last_line)
        if len(self._recent_errors) >= IDENTICAL_ERRORS:
            raise StabsearchError(
                f"{IDENTICAL_ERRORS} trials in a row ended with the same error:\n{result.detail}"
            )
