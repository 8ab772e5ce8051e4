"""Decide which failures of a sweep to investigate, and when."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Cell, Settings
from stabsearch.core.summary import BaselineVerdict, Diagnosis, Fix
from stabsearch.core.torch_warnings import broadcast_warning
from stabsearch.core.trial import Outcome, Trial
from stabsearch.core.worker_reports import BadBatch
from stabsearch.diagnosis.audit import Audits
from stabsearch.diagnosis.case import Case, NoEvidence, Probe, is_sudden
from stabsearch.diagnosis.causes import learning_faults
from stabsearch.diagnosis.causes.precision_faults import LOST_SHARE, lost_updates
from stabsearch.diagnosis.causes.rate_faults import RATE_CAUSES, with_limit
from stabsearch.diagnosis.investigate import investigate
from stabsearch.diagnosis.scan import Scan, scan_data
from stabsearch.judging.signs import loss_never_moved, never_had_a_gradient, ran_away
from stabsearch.mapping.evidence import Evidence, History
from stabsearch.mapping.exclusions import excluded_by

MAX_INVESTIGATIONS = 8
# A failure this far below one that was put down to the learning rate is investigated afresh.
FAR_LOWER = 8
DATA_CAUSES = ("bad_sample", "bad_buffer")

Test = Callable[[Case], Diagnosis | None]


class Triage:
    def __init__(
        self, history: History, probe: Probe, folder: Path, announce: Callable[[str], None]
    ) -> None:
        """What a diagnosis excludes is added to `history`. A bad batch is saved in `folder`."""
        self._history = history
        self._probe = probe
        self._folder = folder
        self._announce = announce
        self._scan = Scan()
        self._audits = Audits(history.evidence.space.plan, probe)
        self._found: dict[Trial, Diagnosis] = {}
        self._audited: list[Diagnosis] = []
        # The signs that have been looked into, each with the params that showed it.
        self._tested: set[Hashable] = set()
        self.warnings: list[str] = []
        # Trials that the budget could not pay to look into, or whose replays were cut off.
        self.undiagnosed: list[Trial] = []

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """One for each cause and scope, those that no setting cures first."""
        evidence = self._history.evidence
        found = [with_limit(each, evidence, trial.cell) for trial, each in self._found.items()]
        distinct: dict[Hashable, Diagnosis] = {}
        for each in [*self._audited, *found, *self._scan.diagnoses]:
            first = distinct.setdefault((each.cause, repr(each.rules_out)), each)
            first.trials = sorted({*first.trials, *each.trials})
        # One fault may show at a tiny learning rate on one seed, and only at a real one on another.
        certain = {(d.cause, d.where) for d in distinct.values() if d.rules_out == {}}
        kept = [
            d for d in distinct.values() if d.rules_out == {} or (d.cause, d.where) not in certain
        ]
        return sorted(kept, key=lambda each: each.fixable_by_settings)

    def scan(self) -> Scan:
        space = self._history.evidence.space
        if space.plan.scan_seconds != 0:
            self._announce("Scanning the data")
            self._scan = scan_data(space, self._probe)
        for diagnosis in self._scan.diagnoses:
            self._save_batch(diagnosis, self._scan.report.batch, "bad-batch-scan.npz")
        self.warnings += self._scan.warnings
        return self._scan

    def audit(self, settings: Settings) -> bool:
        """Audit the setting, and return whether it is free of every fault found so far."""
        evidence = self._history.evidence
        if not (evidence.space.plan.has_only_curves or evidence.diagnosed_in(settings.cell)):
            faults, warnings = self._audits.of(settings)
            self._audited += faults
            self.warnings += [each for each in warnings if each not in self.warnings]
            self._history.exclude(faults)
            self._history.note_rise(settings.cell, self._audits.untested_rise(settings))
        return not self._history.evidence.diagnosed_in(settings.cell)

    def audit_space(self) -> None:
        """Audit the baseline, a cell of each fp16 precision, and one of any other."""
        space = self._history.evidence.space
        lr = space.plan.rates.nearest(2**space.centre / 8)
        firsts = {_fp16_kind(cell): cell.at(lr) for cell in reversed(space.targets)}
        baseline = space.plan.baseline if space.plan.runs_job else None
        for settings in filter(None, [baseline, *firsts.values()]):
            if space.facts.can_test(settings.cell.precision):
                self.audit(settings)

    def suspect(self, evidence: Evidence) -> Trial | None:
        """Find a run whose trouble may not be the rate, so that searching on may be wasted."""
        if len(self._found) >= MAX_INVESTIGATIONS:
            return None
        for trial in evidence.trials:
            if self._test_for(trial, evidence):
                return trial
        for lowest, *_ in _kinds(evidence).values():
            if _is_sudden(lowest, evidence) and self._is_unexplained(lowest, evidence):
                return lowest
        return None

    def look_into_suspects(self) -> None:
        while trial := self.suspect(evidence := self._history.evidence):
            if test := self._test_for(trial, evidence):
                self._tested.add((test, trial.cell.params))
                self._apply(test, trial, evidence)
            else:
                self.diagnose(trial, evidence)

    def look_into_learning(self) -> None:
        """Where no run has learnt much, find out whether any could."""
        evidence = self._history.evidence
        judged = evidence.judgements
        open_runs = [trial for trial in evidence.survivors if not evidence.diagnosed_in(trial.cell)]
        is_known = evidence.seen_to_learn or evidence.uses_input or evidence.loss_says_nothing
        if open_runs and not (is_known or any(each.adversarial for each in judged.values())):
            longest = max(trial.spec.steps for trial in open_runs)
            runs = [trial for trial in open_runs if trial.spec.steps == longest]
            best = min(runs, key=lambda trial: judged[trial].final_loss or 0.0)
            self._apply(learning_faults.nothing_learns, best, evidence)

    def explain(self, verdict: BaselineVerdict | None, only: Settings | None = None) -> None:
        """Diagnose the baseline's failure, then one of each other kind.

        With `only`, higher rates were run to place its limit, and are expected to blow up.
        """
        evidence = self._history.evidence
        if verdict:
            self._explain_baseline(evidence, verdict)
        kinds = _kinds(evidence)
        for kind, (lowest, *_) in kinds.items():
            known = any(_kind_of(trial, evidence) == kind for trial in self._found)
            known |= evidence.exclusion_of(lowest.cell) in evidence.diagnosed
            expected = only and lowest.lr > only.lr and not _is_sudden(lowest, evidence)
            if not (expected or known) and len(self._found) < MAX_INVESTIGATIONS:
                self.diagnose(lowest, evidence)
        for trial, diagnosis in self._found.items():
            alike = kinds.get(_kind_of(trial, evidence), [])
            diagnosis.trials = (
                sorted(each.number for each in alike) if trial in alike else [trial.number]
            )
        self._explain_rounding(evidence, only)

    def _explain_rounding(self, evidence: Evidence, only: Settings | None) -> None:
        """Diagnose one of the runs in which many half-precision weights never moved."""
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
        """Find the trial's cause. There is none if it did not fail, and shows no silent fault."""
        sign = _sign_of(trial, evidence)
        tests = [sign] if sign else []
        if trial in evidence.failures:
            tests.append(partial(investigate, scan=self._scan.report, fixes=fixes))
        elif trial.cell.precision.endswith("-true") and evidence.space.facts.can_test("fp32"):
            tests.append(lost_updates)
        for test in tests:
            if found := self._apply(test, trial, evidence):
                return with_limit(found, evidence, trial.cell)
        return None

    def _apply(self, test: Test, trial: Trial, evidence: Evidence) -> Diagnosis | None:
        self._announce(f"Diagnosing trial {trial.number}")
        case = Case(self._probe, evidence, trial)
        diagnosis = None
        try:
            diagnosis = test(case)
        except (OutOfBudget, NoEvidence):
            is_a_sign = test is _sign_of(trial, evidence) or test is learning_faults.nothing_learns
            diagnosis = None if is_a_sign else learning_faults.collapse_at_a_high_rate(case)
            if not diagnosis:
                self.undiagnosed.append(trial)
        if case.uses_input:
            self._history.note_use_of_input()
        if case.cut_off_note and not diagnosis:
            case.warnings.append(f"Trial {trial.number} was not diagnosed. {case.cut_off_note}")
        if diagnosis:
            folder = shlex.quote(str(self._folder))
            diagnosis.command = f"stabsearch diagnose {folder} --trial {trial.number}"
            diagnosis.trials = [trial.number]
            self._save_batch(diagnosis, case.replay.batch, f"bad-batch-trial-{trial.number}.npz")
            self._found[trial] = diagnosis
            self._history.exclude([diagnosis])
        self.warnings += case.warnings
        return diagnosis

    def _test_for(self, trial: Trial, evidence: Evidence) -> Test | None:
        test = _sign_of(trial, evidence)
        known = (test, trial.cell.params) in self._tested or evidence.diagnosed_in(trial.cell)
        return None if known else test

    def _explain_baseline(self, evidence: Evidence, verdict: BaselineVerdict) -> None:
        """Diagnose its first failure, unless one is known, and put that diagnosis first."""
        own = [t for t in evidence.failures if t.spec.settings == evidence.space.plan.baseline]
        if not own:
            return
        trial = min(own, key=lambda each: (each not in self._found, each.result.steps))
        known = self._found.get(trial)
        # A fault that has been found explains a run that did not learn, or that raised.
        if not known and evidence.diagnosed_in(trial.cell) and not is_sudden(trial.result):
            return
        if not known or known.cause in RATE_CAUSES:
            fixes = [*verdict.fixes, *verdict.partial_fixes]
            self.diagnose(trial, evidence, fixes if fixes or verdict.no_fix else None)
        if trial in self._found:  # the budget may have ended
            self._found = {trial: self._found[trial]} | self._found

    def _save_batch(self, diagnosis: Diagnosis, batch: BadBatch | None, name: str) -> None:
        if diagnosis.cause in DATA_CAUSES and batch and batch.archive:
            (self._folder / name).write_bytes(batch.archive)
            diagnosis.evidence["batch_file"] = name
            diagnosis.advice += f" The batch is saved as {name}."

    def _is_unexplained(self, trial: Trial, evidence: Evidence) -> bool:
        exclusions = list(excluded_by(list(self._found.values())))
        if evidence.judgements[trial].crashed:
            exclusions = list(evidence.diagnosed)  # the scan may have met the same exception
        if any(each.holds(trial.cell) for each in exclusions):
            return False
        kind = _kind_of(trial, evidence)
        alike = [t for t in [*self._found, *self.undiagnosed] if _kind_of(t, evidence) == kind]
        return all(other.lr >= FAR_LOWER * trial.lr for other in alike)


def _sign_of(trial: Trial, evidence: Evidence) -> Test | None:
    """The test of the silent fault that this run shows a sign of."""
    result = trial.result
    if broadcast_warning(result.warnings):
        return learning_faults.broadcast_loss
    has_instrument = not evidence.space.plan.has_only_curves
    if never_had_a_gradient(result) and has_instrument:
        return learning_faults.no_gradient
    if loss_never_moved(result) and has_instrument and not evidence.loss_says_nothing:
        return learning_faults.flat_loss
    may_go_anywhere = evidence.judgements[trial].adversarial or evidence.loss_says_nothing
    if ran_away(result) and not may_go_anywhere:
        return learning_faults.unbounded_loss
    return learning_faults.dead_seed if trial in evidence.out_of_order else None


def _is_sudden(trial: Trial, evidence: Evidence) -> bool:
    return evidence.judgements[trial].crashed or is_sudden(trial.result)


def _kinds(evidence: Evidence) -> dict[Hashable, list[Trial]]:
    """The failures of each kind, from the lowest learning rate up: that one tells most."""
    kinds = defaultdict(list)
    for trial in sorted(evidence.failures, key=lambda each: each.lr):
        kinds[_kind_of(trial, evidence)].append(trial)
    return kinds


def _kind_of(trial: Trial, evidence: Evidence) -> Hashable:
    result = trial.result
    exclusion = evidence.exclusion_of(trial.cell)
    if evidence.judgements[trial].crashed:
        return Outcome.ERROR, result.where, exclusion
    if not is_sudden(result):
        return exclusion
    return result.phase, result.loss_scale_collapsed, _fp16_kind(trial.cell), exclusion


def _fp16_kind(cell: Cell) -> str | None:
    """Its precision, if that is one which can overflow."""
    return cell.precision if cell.precision.startswith("fp16") else None
