"""Refuse to carry on in a folder whose trials met a fault that has since been repaired."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stabsearch.core.errors import UnlikeTrials
from stabsearch.core.experiment import Experiment
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Kind, Trial
from stabsearch.diagnosis.triage import DATA_CAUSES
from stabsearch.sweep.context import Sweep

REPLAYS = 3


def refuse_if_repaired(sweep: Sweep, stored: Sequence[Trial], earlier: Sequence[Diagnosis]) -> None:
    """Look again for the faults that were found, since no digest covers the data."""
    if not stored:
        return
    for fault in earlier:
        if _is_gone(sweep, fault, stored):
            met = f"met a fault ({fault.cause.replace('_', ' ')}) that is no longer there"
            raise UnlikeTrials(
                f"This folder's trials {met}, so the data or the code has changed. They would give "
                "a false map beside new ones: choose another --out.",
                change=f"its trials {met}",
            )


def _is_gone(sweep: Sweep, fault: Diagnosis, stored: Sequence[Trial]) -> bool:
    trial = next((each for each in stored if each.number == fault.trial), None)
    if trial is None:
        was_audited = fault.rules_out == {} and fault.cause not in DATA_CAUSES
        return was_audited and all(each.cause != fault.cause for each in sweep.triage.diagnoses)
    is_certain = fault.rules_out is not None or fault.cause in DATA_CAUSES
    return is_certain and fault.cause != "nondeterministic" and _now_differs(sweep, trial)


def _now_differs(sweep: Sweep, trial: Trial) -> bool:
    spec = replace(trial.spec, kind=Kind.DIAGNOSIS, experiment=Experiment())
    before = trial.result
    for _ in range(REPLAYS):
        (now,) = sweep.probe([spec])
        if before.failed:
            is_alike = now.failed
        else:
            is_alike = math.isclose(sum(now.losses), sum(before.losses), rel_tol=0.05)
        if is_alike or not now.is_evidence:
            return False
    return True
