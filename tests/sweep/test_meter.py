from synthetic import CELL, Oracle, curve, evidence_of, finished, goes_nan, learns, plan_of, trial

from stabsearch.core.trial import Kind
from stabsearch.mapping.evidence import History
from stabsearch.report.progress_bar import status_of
from stabsearch.sweep.meter import Meter
from stabsearch.sweep.pool import Pool


def test_the_total_holds_a_running_trials_steps_until_it_ends():
    plan, oracle, seen = plan_of(), Oracle(lambda spec: goes_nan(20), 2), []
    pool = Pool(plan, oracle, Meter(plan, oracle, [seen.append], 0))
    pool.submit(0, plan.spec(CELL.at(0.1), Kind.SEARCH, 100))
    pool.meter.begin("Searching", 0)
    pool.collect()
    assert [(each.steps, each.total_steps) for each in seen] == [(0, 100), (20, 20)]


def test_the_progress_counts_runs_that_collapsed_beside_those_that_were_pruned():
    trials = [trial(0.01, learns()), trial(0.1, finished(curve(2.3, 2.3))), trial(1, goes_nan(9))]
    meter = Meter(plan_of(), Oracle(None, 1), [(seen := []).append], len(trials))
    meter.follow(History(evidence_of([]).space, trials))
    meter.report()
    assert status_of(seen[0]) == "3 trials, 2 failed (1 pruned)"
