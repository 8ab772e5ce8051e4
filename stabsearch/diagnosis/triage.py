"""Decide which failures of a sweep to investigate, and when."""

import shlex
from collections import defaultdict
from collections.abc import Hashable

from stabsearch.core.summary import BaselineVerdict, Diagnosis, Fix
from stabsearch.core.trial import Trial
from stabsearch.diagnosis.case import Case, came_unannounced, scale_collapsed
from stabsearch.diagnosis.causes.precision_faults import LOST_SHARE, lost_updates
from stabsearch.diagnosis.investigate import investigate
from stabsearch.diagnosis.scan import Scan
from stabsearch.mapping.evidence import StabilityMap, Territory
from stabsearch.sweep.runner import Runner

MAX_INVESTIGATIONS = 8
# A failure this far below one that was put down to the rate is investigated afresh.
FAR_LOWER = 8
DATA_CAUSES = ("bad_sample", "bad_buffer")
RATE_CAUSES = ("learning_rate", "warmup", "attention_growth")


class Diagnostician:
    def __init__(self, runner: Runner, territory: Territory, scan: Scan) -> None:
        self._runner, self._territory, self._scan = runner, territory, scan
        self._folder = runner.journal.folder
        self._found: dict[Trial, Diagnosis] = {}
        for diagnosis in scan.diagnoses:
            if diagnosis.cause in DATA_CAUSES:
                self._save_batch(diagnosis, scan.findings["fault"]["archive"], "bad-batch-scan.npz")

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """One for each cause and scope, those that no setting cures first."""
        distinct: dict[Hashable, Diagnosis] = {}
        for each in [*self._found.values(), *self._scan.diagnoses]:
            first = distinct.setdefault((each.cause, repr(each.rules_out)), each)
            first.trials = sorted({*first.trials, *each.trials})
        return sorted(distinct.values(), key=lambda each: each.fixable_by_settings)

    def suspect(self, stability: StabilityMap) -> Trial | None:
        """A failure that the rate may be innocent of. Searching on may be wasted until we know."""
        if len(self._found) >= MAX_INVESTIGATIONS:
            return None
        for kind, trials in self._kinds(stability).items():
            trial = trials[0]
            if came_unannounced(trial.result) and self._is_news(kind, trial, stability):
                return trial
        return None

    def look_into_suspects(self) -> None:
        while trial := self.suspect(
            stability := StabilityMap(self._territory, self._runner.trials)
        ):
            self.diagnose(trial, stability)

    def explain_the_rest(self, verdict: BaselineVerdict | None) -> None:
        """The baseline's failure, then one of each other kind."""
        stability = StabilityMap(self._territory, self._runner.trials)
        baseline, judgements = self._runner.plan.baseline, stability.judgements
        own = [
            t for t in judgements if t.spec.settings == baseline and judgements[t].outcome.failed
        ]
        if own and verdict:
            trial = min(own, key=lambda each: (each not in self._found, each.result.steps))
            earlier = self._found.get(trial)
            if earlier is None or earlier.cause in RATE_CAUSES:
                self.diagnose(
                    trial, stability, verdict.fixes if verdict.fixes or verdict.no_fix else None
                )
            self._found = {trial: self._found[trial]} | self._found
        kinds = self._kinds(stability)
        for kind, trials in kinds.items():
            # A check's search fails on purpose, far above a baseline that may be fine.
            routine = self._runner.plan.check and not came_unannounced(trials[0].result)
            known = any(_kind_of(trial, stability) == kind for trial in self._found)
            known |= trials[0] in self._found or (
                stability.zone_of(trials[0].spec.settings.cell) in self._territory.condemned
            )
            if not (routine or known) and len(self._found) < MAX_INVESTIGATIONS:
                self.diagnose(trials[0], stability)
        for trial, diagnosis in self._found.items():
            diagnosis.trials = sorted(
                each.number for each in kinds.get(_kind_of(trial, stability), [])
            )
        rounded = [
            trial
            for trial in judgements
            if trial.spec.settings.cell.precision.endswith("-true")
            and (trial.result.unmoved_share or 0.0) > LOST_SHARE
            and (trial.spec.settings == baseline or not self._runner.plan.check)
        ]
        if rounded:
            trial = max(rounded, key=lambda t: (t.spec.settings == baseline, t.spec.settings.lr))
            self.diagnose(trial, stability)

    def diagnose(
        self, trial: Trial, stability: StabilityMap, fixes: list[Fix] | None = None
    ) -> Diagnosis | None:
        """None for a trial that did not fail, and loses no updates."""
        self._runner.begin(f"Diagnosing trial {trial.number}")
        case = Case(self._runner, stability, trial)
        failed = stability.judgements[trial].outcome.failed
        diagnosis = investigate(case, self._scan.findings, fixes) if failed else lost_updates(case)
        if diagnosis is None:
            return None
        diagnosis.command = (
            f"stabsearch diagnose {shlex.quote(str(self._folder))} --trial {trial.number}"
        )
        diagnosis.trials = [trial.number]
        if diagnosis.cause in DATA_CAUSES:
            self._save_batch(
                diagnosis, case.seen.get("archive"), f"bad-batch-trial-{trial.number}.npz"
            )
        self._found[trial] = diagnosis
        self._territory.condemn([diagnosis])
        return diagnosis

    def _save_batch(self, diagnosis: Diagnosis, archive: bytes | None, name: str) -> None:
        if archive:
            (self._folder / name).write_bytes(archive)
            diagnosis.evidence["batch_file"] = name
            diagnosis.advice += f" The batch is saved as {name}."

    def _kinds(self, stability: StabilityMap) -> dict[Hashable, list[Trial]]:
        """The failures of each kind, from the lowest rate up: that one tells most."""
        kinds = defaultdict(list)
        for trial in sorted(stability.judgements, key=lambda each: each.spec.settings.lr):
            if stability.judgements[trial].outcome.failed:
                kinds[_kind_of(trial, stability)].append(trial)
        return kinds

    def _is_news(self, kind: Hashable, trial: Trial, stability: StabilityMap) -> bool:
        cell, lr = trial.spec.settings.cell, trial.spec.settings.lr
        for other, diagnosis in self._found.items():
            if (
                diagnosis.rules_out is not None
                and diagnosis.rules_out.items() <= cell.axes().items()
            ):
                return False
            if _kind_of(other, stability) == kind and other.spec.settings.lr < FAR_LOWER * lr:
                return False
        return True


def _kind_of(trial: Trial, stability: StabilityMap) -> Hashable:
    result, cell = trial.result, trial.spec.settings.cell
    zone = stability.zone_of(cell)
    if not came_unannounced(result):
        return "blow-up", zone and zone.reason
    half = cell.precision if cell.precision.startswith("fp16") else None
    return result.phase, scale_collapsed(result), half, zone and zone.reason
