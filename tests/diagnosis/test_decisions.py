"""What a diagnosis concludes from made-up replays, with no training."""

from dataclasses import replace

import pytest
from synthetic import curve, evidence_of, finished, goes_nan, learns, trial

from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.core.worker_reports import BadBatch, Origin, ScanReport
from stabsearch.diagnosis.case import Case
from stabsearch.diagnosis.causes import precision_faults
from stabsearch.diagnosis.scan import scan_data


def test_under_scale_a_small_models_replay_is_not_held_against_a_larger_model():
    small, large = (("width", 8),), (("width", 32),)
    # After an early spike it does as well as a model so small can.
    limited = finished(curve(4.6, 6.0, *[3.9] * 8))
    trials = [
        trial(0.1, limited, params=small),
        trial(0.01, finished(curve(4.6, *[0.5] * 3)), params=large),
    ]
    scale = {"param": "width", "sizes": [8, 16, 32], "target": 128}
    evidence = evidence_of(trials, scale=scale, budget={"share": 0.1})
    case = Case(lambda specs: [limited], evidence, trials[0])
    assert evidence.judgements[trials[0]].outcome is Outcome.STABLE
    assert case.survives(case.spec())


def test_a_precision_is_advised_where_steps_could_not_be_timed():
    """A script's log may arrive all at once."""
    failed = trial(0.01, goes_nan(5), precision="fp16-mixed")
    untimed = replace(learns(), step_seconds=None)
    case = Case(lambda specs: [untimed] * len(specs), evidence_of([failed]), failed)
    assert "Use bf16-mixed, which was stable" in precision_faults.at_any_rate(case).advice


@pytest.mark.parametrize("fits_in_fp32", [True, False])
def test_the_scan_rules_out_the_precision_only_if_it_ran_in_fp32(fits_in_fp32):
    def probe(specs):
        if specs[0].settings.cell.precision == "fp32" and not fits_in_fp32:
            return [TrialResult(outcome=Outcome.OOM)]
        batch = BadBatch(size=32, rows=[3], samples=[3])
        origin = Origin(operation="exp", dtype="float16", largest_input=20.0)
        return [TrialResult(scan=ScanReport(batch=batch, origin=origin))]

    space = evidence_of([], {"precision": "fp16-mixed"}).space
    (found,) = scan_data(space, probe).diagnoses
    assert ("the precision" in found.ruled_out[0]) is fits_in_fp32
