import subprocess
import sys
from dataclasses import replace

import pytest
from synthetic import CELL, bracketing, evidence_of, goes_nan, trial

from stabsearch.core.axes import PARAM_SPAN, evenly_scaled
from stabsearch.core.summary import Diagnosis
from stabsearch.mapping.evidence import History

PRECISIONS = {"precision": ["fp32", "fp16-true"], "batch_size": [32, 64]}


def test_what_failures_at_the_lowest_rate_share_is_excluded_and_nothing_else():
    dead = [trial(1e-9, goes_nan(20), precision="fp16-true", batch_size=size) for size in (32, 64)]
    evidence = evidence_of([*bracketing(0.1), *dead], PRECISIONS)
    excluded = [cell.precision for cell in evidence.space.cells if evidence.exclusion_of(cell)]
    assert excluded == ["fp16-true"] * 2
    assert 2 ** evidence.limit(CELL)[0] == pytest.approx(0.1, rel=0.1)


def test_the_evidence_is_replaced_only_when_something_is_added():
    trials = bracketing(0.1)
    history = History(evidence_of([]).space, trials)
    first = history.evidence
    history.add(trials[:2])
    history.exclude([Diagnosis(cause="warmup", fixable_by_settings=True, advice="")])
    assert history.evidence is first
    history.exclude(
        [Diagnosis(cause="unknown", fixable_by_settings=False, advice="", rules_out={})]
    )
    assert history.evidence.exclusion_of(CELL) and not first.exclusion_of(CELL)


ORDINARY = [[1, 2], [0, 0.1, 0.2], [1e-2, 1e-4, 1e-3], [-1, 0, 1]]
PAST_A_FLOAT = [[10**18, 10**18 + 1, 10**18 + 2], [0.5, 10**350], [0, 10**350], [-1e308, 1e308]]


@pytest.mark.parametrize("values", ORDINARY + PAST_A_FLOAT)
def test_evenly_spaced_params_lie_where_their_ranks_do(values):
    places = evenly_scaled(values)
    assert [place - min(places) for place in places] == pytest.approx(
        [sorted(values).index(value) * PARAM_SPAN / (len(values) - 1) for value in values]
    )


def test_an_untried_param_takes_after_the_value_that_is_nearer_to_it():
    ends = [(8, 0.1), (512, 0.0125)]
    trials = [t for width, limit in ends for t in bracketing(limit, params=(("width", width),))]
    evidence = evidence_of(trials, {"params": {"width": [8, 9, 512]}})
    near = replace(CELL, params=(("width", 9),))
    assert 2 ** evidence.limit(near)[0] > 0.07


def test_mapping_and_judging_load_no_runner_journal_optuna_or_torch():
    code = "import sys, stabsearch.mapping.proposer, stabsearch.judging.tally; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"optuna", "torch", "stabsearch.sweep", "stabsearch.store"} & set(loaded)
