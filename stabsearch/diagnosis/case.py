"""One failed trial under investigation: its replays, and the notes for its diagnosis."""

from dataclasses import replace
from statistics import median
from typing import Any

from stabsearch.core.experiment import Experiment
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Kind, Outcome, Trial, TrialResult, TrialSpec
from stabsearch.diagnosis.findings import facts_of, place_of
from stabsearch.mapping.evidence import StabilityMap
from stabsearch.sweep.runner import Runner

# The control rate: too low to harm anything, so that what still fails is not the rate's fault.
TINY_RATE = 1e-9
TINY = {"lr": TINY_RATE}


def scale_collapsed(result: TrialResult) -> bool:
    return (
        result.outcome is Outcome.DIVERGED
        and result.skipped_updates > 0
        and "scale" in result.detail
    )


def is_sane(loss: float, first: float) -> bool:
    """Not far above the run's first loss."""
    return loss < first + 2 * max(abs(first), 1.0)


def came_unannounced(result: TrialResult) -> bool:
    """A NaN or a collapsing loss scale, with no rise of the loss or the gradients before it."""
    if result.outcome is not Outcome.NONFINITE and not scale_collapsed(result):
        return False
    losses = result.losses
    norms = [norm for norm in result.curves.get("grad_norm", []) if norm is not None]
    if losses and not is_sane(max(losses[-5:]), losses[0]):
        return False
    return not norms or max(norms[-5:]) <= 30 * max(norms[0], median(norms))


class Case:
    def __init__(self, runner: Runner, stability: StabilityMap, trial: Trial) -> None:
        self.runner, self.stability, self.trial = runner, stability, trial
        self.settings, self.cell = trial.spec.settings, trial.spec.settings.cell
        self.step = trial.result.steps
        # Long enough to fail again, and to show that a cure did not merely put the failure off.
        self.length = min(trial.spec.steps, max(2 * self.step, self.step + 10))
        self.ruled_out: list[str] = []
        self.evidence: dict[str, Any] = {}
        self.seen: dict[str, Any] = {}
        self.reproduced = self.replays = self.steps_spent = 0

    @property
    def origin(self) -> dict[str, Any]:
        return self.seen.get("origin") or {}

    def spec(
        self,
        change: dict[str, Any] | None = None,
        *,
        steps: int = 0,
        seed: int = 0,
        **experiment: Any,
    ) -> TrialSpec:
        """The same trial, but for `change`. `seed` is added to the trial's own."""
        return replace(
            self.trial.spec,
            settings=self.settings.changed(change or {}),
            steps=steps or self.length,
            seed=self.trial.spec.seed + seed,
            kind=Kind.DIAGNOSIS,
            experiment=Experiment(**experiment),
        )

    def run(self, *specs: TrialSpec) -> list[TrialResult]:
        results = self.runner.probe(specs)
        self.steps_spent += sum(r.steps + r.findings.get("extra_steps", 0) for r in results)
        return results

    def outcomes(self, *specs: TrialSpec) -> list[tuple[Outcome, TrialResult]]:
        """Each run judged beside the sweep's trials, since a finite run may still be dead."""
        results = self.run(*specs)
        trials = [Trial(number=-1, spec=s, result=r) for s, r in zip(specs, results, strict=True)]
        judgements = self.stability.territory.judge([*self.stability.judgements, *trials])
        return [(judgements[trial].outcome, trial.result) for trial in trials]

    def survives(self, spec: TrialSpec) -> bool:
        return self.outcomes(spec)[0][0].survived

    def count_replays(self, results: list[TrialResult]) -> None:
        self.replays += len(results)
        self.reproduced += sum(self.is_the_same(result) for result in results)

    def is_the_same(self, result: TrialResult) -> bool:
        original = self.trial.result
        return result.outcome is original.outcome and result.steps == original.steps

    def diagnosis(self, cause: str, finding: str, advice: str, **fields: Any) -> Diagnosis:
        """With `rules_out={}`, no setting helps."""
        result = self.trial.result
        step = (
            self.step
            if result.outcome.failed
            else self.stability.judgements[self.trial].failed_step
        )
        defaults: dict[str, Any] = {
            "phase": self.origin.get("phase") or result.phase,
            "step": step,
            "where": place_of(self.origin) or _named_in(result),
            "fixable_by_settings": fields.get("rules_out") != {},
            "evidence": facts_of(self.origin) | self.evidence,
        }
        return Diagnosis(
            **defaults | fields,
            cause=cause,
            finding=finding,
            advice=advice,
            ruled_out=self.ruled_out,
            trial=self.trial.number,
            reproduced=self.reproduced,
            replays=self.replays,
            steps=self.steps_spent,
        )


def _named_in(result: TrialResult) -> str | None:
    named = result.phase in ("init", "update", "buffer", "backward")
    return result.detail.partition(" in ")[2].removeprefix("the gradient of ") if named else None
