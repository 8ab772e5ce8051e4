import math

import pytest
from synthetic import (
    START,
    bracketing,
    crashes,
    curve,
    evidence_of,
    finished,
    goes_nan,
    learns,
    limit_at,
    sweep_of,
    trial,
)

from stabsearch.core.trial import Outcome
from stabsearch.mapping.proposer import Proposer
from stabsearch.sweep.search import search

SIZES = {"batch_size": [8, 32, 128]}


def proposal(evidence, running=(), max_steps=math.inf):
    return Proposer(evidence).propose(evidence, running, max_steps)


def test_the_next_trial_lies_near_the_limit():
    assert proposal(evidence_of(bracketing(0.1))).lr == pytest.approx(0.1, rel=0.3)


def test_running_trials_send_the_next_ones_elsewhere():
    evidence, running = evidence_of(bracketing(0.1), SIZES), []
    for _ in range(2):
        running.append(proposal(evidence, running))
    assert {each.cell.batch_size for each in running} == {8, 128}


def test_a_trial_that_ended_since_the_last_fit_counts_as_pending():
    trials = bracketing(0.1) * 3
    before = evidence_of(trials, SIZES)
    proposer, first = Proposer(before), proposal(before)
    after = evidence_of(
        [*trials, trial(first.lr, learns(), batch_size=first.cell.batch_size)], SIZES
    )
    assert proposer.updated(after) is proposer
    assert proposer.propose(after, [], math.inf) == proposal(before, [first]) != first


def test_a_rung_of_the_ladder_is_not_started_twice():
    evidence = evidence_of([], SIZES)
    rung = proposal(evidence)
    assert proposal(evidence, [rung]) != rung


def test_no_trial_is_proposed_that_the_budget_cannot_finish():
    assert proposal(evidence_of(bracketing(0.1)), max_steps=99) is None


@pytest.mark.parametrize("slots", [1, 8])
def test_trials_in_flight_never_overspend_the_budget_or_share_a_seed(tmp_path, slots):
    sweep, ran = sweep_of(tmp_path, limit_at(0.1), slots=slots, budget={"steps": 1500})
    search(sweep)
    assert 1400 < sum(each.result.steps for each in sweep.evidence.trials) <= 1500
    assert len({spec.seed for spec in ran}) == len(ran) == len(sweep.evidence.trials)


@pytest.mark.parametrize(
    ("result", "lr"),
    [
        (goes_nan(20), 0.001),
        (finished(curve(START, START), movement=1.0), 0.001),
        (finished(curve(START, START), movement=1e-6), 0.064),
    ],
    ids=["failed", "may be dead", "barely moved"],
)
def test_until_a_run_learns_the_ladder_moves_by_a_rung(result, lr):
    assert proposal(evidence_of([trial(0.008, result)])).lr == lr


def test_cells_that_ran_out_of_memory_are_left_alone():
    evidence = evidence_of(
        [*bracketing(0.1, batch_size=8), trial(0.1, crashes(Outcome.OOM))], SIZES
    )
    assert proposal(evidence).cell.batch_size == 8
