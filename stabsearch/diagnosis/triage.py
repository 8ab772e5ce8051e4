"""Decide which failures of a sweep to investigate, and when."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

from stabsearch.core.settings import Settings
from stabsearch.core.summary import BaselineVerdict, Diagnosis, Fix
from stabsearch.core.trial import Trial
from stabsearch.core.worker_reports import BadBatch
from stabsearch.diagnosis.case import Case, Probe, is_sudden
from stabsearch.diagnosis.causes.precision_faults import LOST_SHARE, lost_updates
from stabsearch.diagnosis.investigate import investigate
from stabsearch.diagnosis.scan import Scan, scan_data
from stabsearch.mapping.evidence import Evidence, History
from stabsearch.mapping.exclusions import excluded_by

MAX_INVESTIGATIONS = 8
# A failure this far below one that was put down to the learning rate is investigated afresh.
FAR_LOWER = 8
DATA_CAUSES = ("bad_sample", "bad_buffer")
RATE_CAUSES = ("learning_rate", "warmup", "attention_growth")


class Triage:
    def __init__(
        self, history: History, probe: Probe, folder: Path, announce: Callable[[str], None]
    ) -> None:
        """What a diagnosis excludes is added to `history`. A bad batch is saved in `folder`."""
        self._history, self._probe, self._folder, self._announce = history, probe, folder, announce
        self._scan = Scan()
        self._found: dict[Trial, Diagnosis] = {}

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """One for each cause and scope, those that no setting cures first."""
        distinct: dict[Hashable, Diagnosis] = {}
        for each in [*self._found.values(), *self._scan.diagnoses]:
            first = distinct.setdefault((each.cause, repr(each.rules_out)), each)
            first.trials = sorted({*first.trials, *each.trials})
        return sorted(distinct.values(), key=lambda each: each.fixable_by_settings)

    def scan(self) -> Scan:
        space = self._history.evidence.space
        if space.plan.scan_seconds != 0:
            self._announce("Scanning the data")
            self._scan = scan_data(space, self._probe)
        for diagnosis in self._scan.diagnoses:
            self._save_batch(diagnosis, self._scan.report.batch, "bad-batch-scan.npz")
        return self._scan

    def suspect(self, evidence: Evidence) -> Trial | None:
        """A failure that the rate may be innocent of. Searching on may be wasted until we know."""
        if len(self._found) >= MAX_INVESTIGATIONS:
            return None
        lowest = (trials[0] for trials in _kinds(evidence).values())
        return next((t for t in lowest if is_sudden(t.result) and self._is_news(t, evidence)), None)

    def look_into_suspects(self) -> None:
        while trial := self.suspect(self._history.evidence):
            self.diagnose(trial, self._history.evidence)

    def explain(self, verdict: BaselineVerdict | None, only: Settings | None = None) -> None:
        """The baseline's failure, then one of each other kind.

        With `only`, other settings were run to place its limit, and are expected to blow up.
        """
        evidence = self._history.evidence
        if verdict:
            self._explain_baseline(evidence, verdict)
        kinds = _kinds(evidence)
        for kind, (lowest, *_) in kinds.items():
            known = any(_kind_of(trial, evidence) == kind for trial in self._found)
            known |= evidence.exclusion_of(lowest.cell) in evidence.diagnosed
            expected = only and not is_sudden(lowest.result)
            if not (expected or known) and len(self._found) < MAX_INVESTIGATIONS:
                self.diagnose(lowest, evidence)
        for trial, diagnosis in self._found.items():
            alike = kinds.get(_kind_of(trial, evidence), [])
            diagnosis.trials = sorted(each.number for each in alike)
        rounded = [
            trial
            for trial in evidence.judgements
            if trial.cell.precision.endswith("-true")
            and (trial.result.unmoved_share or 0.0) > LOST_SHARE
            and only in (None, trial.spec.settings)
        ]
        if rounded:
            baseline = evidence.space.plan.baseline
            self.diagnose(max(rounded, key=lambda t: (t.spec.settings == baseline, t.lr)), evidence)

    def diagnose(
        self, trial: Trial, evidence: Evidence, fixes: list[Fix] | None = None
    ) -> Diagnosis | None:
        """None for a trial that did not fail, and loses no updates."""
        self._announce(f"Diagnosing trial {trial.number}")
        case, failed = Case(self._probe, evidence, trial), trial in evidence.failures
        diagnosis = investigate(case, self._scan.report, fixes) if failed else lost_updates(case)
        if diagnosis:
            folder = shlex.quote(str(self._folder))
            diagnosis.command = f"stabsearch diagnose {folder} --trial {trial.number}"
            diagnosis.trials = [trial.number]
            self._save_batch(diagnosis, case.replay.batch, f"bad-batch-trial-{trial.number}.npz")
            self._found[trial] = diagnosis
            self._history.exclude([diagnosis])
        return diagnosis

    def _explain_baseline(self, evidence: Evidence, verdict: BaselineVerdict) -> None:
        own = [t for t in evidence.failures if t.spec.settings == evidence.space.plan.baseline]
        if trial := min(own, key=lambda t: (t not in self._found, t.result.steps), default=None):
            if trial not in self._found or self._found[trial].cause in RATE_CAUSES:
                self.diagnose(
                    trial, evidence, verdict.fixes if verdict.fixes or verdict.no_fix else None
                )
            self._found = {trial: self._found[trial]} | self._found

    def _save_batch(self, diagnosis: Diagnosis, batch: BadBatch | None, name: str) -> None:
        if diagnosis.cause in DATA_CAUSES and batch and batch.archive:
            (self._folder / name).write_bytes(batch.archive)
            diagnosis.evidence["batch_file"] = name
            diagnosis.advice += f" The batch is saved as {name}."

    def _is_news(self, trial: Trial, evidence: Evidence) -> bool:
        kind, excluded = _kind_of(trial, evidence), excluded_by(list(self._found.values()))
        return not any(each.holds(trial.cell) for each in excluded) and not any(
            _kind_of(other, evidence) == kind and other.lr < FAR_LOWER * trial.lr
            for other in self._found
        )


def _kinds(evidence: Evidence) -> dict[Hashable, list[Trial]]:
    """The failures of each kind, from the lowest learning rate up: that one tells most."""
    kinds = defaultdict(list)
    for trial in sorted(evidence.failures, key=lambda each: each.lr):
        kinds[_kind_of(trial, evidence)].append(trial)
    return kinds


def _kind_of(trial: Trial, evidence: Evidence) -> Hashable:
    result, exclusion = trial.result, evidence.exclusion_of(trial.cell)
    if not is_sudden(result):
        return exclusion
    half = trial.cell.precision if trial.cell.precision.startswith("fp16") else None
    return result.phase, result.loss_scale_collapsed, half, exclusion
