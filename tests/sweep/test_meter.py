from synthetic import CELL, Oracle, goes_nan, plan_of

from stabsearch.core.trial import Kind
from stabsearch.sweep.meter import Meter
from stabsearch.sweep.pool import Pool


def test_the_total_holds_a_running_trials_steps_until_it_ends():
    plan, oracle, seen = plan_of(), Oracle(lambda spec: goes_nan(20), 2), []
    pool = Pool(plan, oracle, Meter(plan, oracle, [seen.append], 0))
    pool.submit(0, plan.spec(CELL.at(0.1), Kind.SEARCH, 100))
    pool.meter.begin("Searching", 0)
    pool.collect()
    assert [(each.steps, each.total_steps) for each in seen] == [(0, 100), (20, 20)]
