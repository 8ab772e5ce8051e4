"""One failed trial under investigation: its replays, and the notes for its diagnosis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from stabsearch.core.experiment import Experiment
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Kind, Outcome, Trial, TrialResult, TrialSpec
from stabsearch.core.worker_reports import Replay
from stabsearch.diagnosis.findings import facts_of, how_it_went, name_rank, place_of
from stabsearch.judging.comparison import Judgement, judge
from stabsearch.judging.tally import distinct
from stabsearch.mapping.evidence import Evidence

# Runs what is not a trial, and gives the results in order.
Probe = Callable[[Sequence[TrialSpec]], list[TrialResult]]
# The values of the cells in which a fault leaves no learning rate that works: {} for all.
Scope = dict[str, Any]

# The control: too low to harm anything, so that what still fails is not the learning rate's fault.
TINY_RATE = 1e-9
TINY: dict[str, Any] = {"lr": TINY_RATE}
# A gradient norm has risen when it is this many times its usual size.
NORM_RISE = 30
# A GPU's kernels round differently from run to run, so a replay may fail this many steps away, or
# this share of its steps.
DRIFT_STEPS, DRIFT_SHARE = 3, 0.1


class NoEvidence(Exception):
    """A replay that a test cannot do without was cut off, so the trial stays in doubt."""


def is_sane(loss: float, first: float) -> bool:
    """Whether a loss is not far above the run's first."""
    return loss < first + 2 * max(abs(first), 1.0)


def is_nonfinite(result: TrialResult) -> bool:
    """Whether it met a NaN, or gradients that overflow at every loss scale."""
    return result.outcome is Outcome.NONFINITE or result.loss_scale_collapsed


def is_sudden(result: TrialResult) -> bool:
    """Whether it stopped being finite with no rise of the loss or the gradients before."""
    if not is_nonfinite(result):
        return False
    losses = result.losses
    norms = [norm for norm in result.curves.get("grad_norm", []) if norm is not None]
    if losses and not is_sane(max(losses[-5:]), losses[0]):
        return False
    return not norms or max(norms[-5:]) <= NORM_RISE * max(norms[0], median(norms))


class Case:
    def __init__(self, probe: Probe, evidence: Evidence, trial: Trial) -> None:
        self._probe = probe
        self.evidence = evidence
        self.trial = trial
        self.plan = evidence.space.plan
        self.facts = evidence.space.facts
        self.settings = trial.spec.settings
        self.cell = trial.cell
        self.step = trial.result.steps
        # Long enough to fail again, and to show that a cure did not merely put the failure off.
        self.length = min(trial.spec.steps, max(2 * self.step, self.step + 10))
        # Rounding needs some steps to grow. A run that was judged at its end has no step to miss.
        drift = max(min(DRIFT_STEPS, self.step // 2), round(DRIFT_SHARE * self.step))
        self.drift = drift if trial.result.failed else 0
        self.replay = Replay()
        self.ruled_out: list[str] = []
        # The cell's values that may be to blame, since the replay without them was cut off.
        self.in_doubt: Scope = {}
        self._cut_off: list[TrialResult] = []
        # For what falls short of a diagnosis.
        self.warnings: list[str] = []
        # The figures behind the finding, for report.json.
        self.figures: dict[str, Any] = {}
        # Whether a replay showed that the model's loss depends on its input.
        self.uses_input = False
        self.reproduced = self.replays = self.steps_spent = 0

    @property
    def judgement(self) -> Judgement:
        return self.evidence.judgements[self.trial]

    def spec(
        self, change: dict[str, Any] | None = None, *, steps: int = 0, seed: int = 0, **how: Any
    ) -> TrialSpec:
        """The same trial, but for `change` and an `Experiment`. `seed` is added to its own."""
        own = self.trial.spec
        steps = steps or self.length
        return replace(
            own,
            settings=self.settings.changed(change or {}),
            steps=steps,
            job_steps=max(own.job_steps, steps) if own.is_shortened else own.job_steps,
            seed=own.seed + seed,
            validation=None,
            own=self.plan.own,
            kind=Kind.DIAGNOSIS,
            experiment=Experiment(**how),
        )

    def run(self, *specs: TrialSpec) -> list[TrialResult]:
        """Run these. Only a result that `is_evidence` speaks for a cause or against it."""
        results = self._probe(specs)
        if not self.trial.result.killed:  # then being killed is not the failure under study
            results = [replace(each, crashed=False) if each.killed else each for each in results]
        self._cut_off += [result for result in results if not result.is_evidence]
        self.steps_spent += round(sum(result.steps + result.extra_steps for result in results))
        return results

    def judged(self, *specs: TrialSpec) -> list[tuple[Judgement, TrialResult]]:
        """Run these, and judge each beside the sweep's trials: a finite run may still be dead."""
        results = self.run(*specs)
        trials = [Trial(number=-1, spec=s, result=r) for s, r in zip(specs, results, strict=True)]
        judgements = judge([*self.evidence.judgements, *trials], has_sizes=bool(self.plan.scale))
        return [(judgements[trial], trial.result) for trial in trials]

    def survives(self, spec: TrialSpec) -> bool | None:
        """Whether the run survives, or None if it was cut off."""
        judged, _ = self.judged(spec)[0]
        return judged.outcome.survived if judged.is_evidence else None

    def must_judge(self, spec: TrialSpec) -> Judgement:
        """Judge a run that the test cannot do without. Raise `NoEvidence` if it is cut off."""
        judged, _ = self.judged(spec)[0]
        if not judged.is_evidence:
            raise NoEvidence
        return judged

    def is_cured_by(self, spec: TrialSpec, *, else_rules_out: str) -> bool:
        """Whether the run survives. If it fails, what it changed is ruled out in those words."""
        survived = self.survives(spec)
        if survived is False:
            self.ruled_out.append(else_rules_out)
        return bool(survived)

    def tried(self, spec: TrialSpec, cured: str, failed: str) -> str:
        """Run a cure, and give the words for how it went."""
        return how_it_went(self.survives(spec), cured, failed)

    @property
    def cut_off_note(self) -> str:
        if not self._cut_off:
            return ""
        endings = sorted({"killed" if each.killed else each.outcome for each in self._cut_off})
        return (
            f"Replays that were cut off show nothing: {len(self._cut_off)} ({', '.join(endings)})."
        )

    def count_replays(self, replays: Sequence[tuple[Judgement, TrialResult]]) -> None:
        for judged, result in replays:
            if judged.is_evidence:
                self.replays += 1
                self.reproduced += self._repeats(judged, result)

    def has_drifted(self, replay: TrialResult) -> bool:
        """Whether its losses differ from the trial's. If not, rounding explains nothing."""
        pairs = zip(replay.losses, self.trial.result.losses, strict=False)
        return self.drift > 0 and any(ours != theirs for ours, theirs in pairs)

    @property
    def latest_step(self) -> int:
        """The last step at which a replay may still fail, within a shortened schedule."""
        spec = self.trial.spec
        latest = self.step + self.drift
        return min(latest, spec.job_steps) if spec.is_shortened else latest

    def _repeats(self, judged: Judgement, replay: TrialResult) -> bool:
        own = self.judgement
        # A worker that dies is last heard of some steps before, and a script's exit is as vague.
        if own.crashed:
            return judged.crashed
        if judged.outcome == own.outcome and replay.steps == self.step:
            return True
        is_near = abs(replay.steps - self.step) <= self.drift
        return replay.failed and is_near and self.has_drifted(replay)

    def distinct_seeds(self, wanted: int) -> int:
        """How many of them can be had: a script that is not given the seed has one run."""
        return 1 if self.plan.ignores_seeds else wanted

    def failing_seeds(self, least: int) -> tuple[int, int]:
        """How many seeds fail with these settings, of how many. More are run up to `least`."""
        judgements = self.evidence.judgements
        steps = self.trial.spec.steps
        same = [
            judgements[trial]
            for trial in distinct(judgements)
            if trial.spec.settings == self.settings
            and (judgements[trial].failed or trial.result.steps >= self.step)
        ]
        more = [
            self.spec(steps=steps, seed=seed)
            for seed in range(1, self.distinct_seeds(least) - len(same) + 1)
        ]
        same += [judged for judged, _ in self.judged(*more)]
        failed = sum(each.failed for each in same)
        seeds = sum(each.is_evidence for each in same)
        self.figures |= {"seeds_failed": failed, "seeds": seeds}
        return failed, seeds

    def diagnosis(
        self, cause: str, finding: str, advice: str, excludes: Scope | None = None, **fields: Any
    ) -> Diagnosis:
        """Make a diagnosis from the notes. No rate works in the cells that it `excludes`."""
        result = self.trial.result
        origin = self.replay.origin
        names_a_tensor = result.phase in ("init", "update", "buffer", "backward")
        rank = result.rank if self.replay.rank is None else self.replay.rank
        defaults: dict[str, Any] = {
            "phase": origin.phase or result.phase,
            "step": self.judgement.failed_step,
            "where": place_of(origin) or (result.where if names_a_tensor else None),
            "rank": rank,
            "fixable_by_settings": excludes != {},
        }
        return Diagnosis(
            **defaults | fields,
            cause=cause,
            finding=" ".join(filter(None, [finding.strip(), name_rank(rank), self.cut_off_note])),
            advice=advice.strip(),
            evidence=facts_of(origin) | self.figures,
            rules_out=excludes,
            ruled_out=self.ruled_out,
            trial=self.trial.number,
            reproduced=self.reproduced,
            replays=self.replays,
            steps=self.steps_spent,
        )
