import pytest
from synthetic import (
    CELL,
    bracketing,
    crashes_at,
    curve,
    evidence_of,
    finished,
    goes_nan,
    limit_at,
    sweep_of,
    trial,
)

from stabsearch.core.summary import BaselineVerdict, Conclusion, Fix, Tally
from stabsearch.sweep import remarks
from stabsearch.sweep.conclusion import conclude


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (trial(1e-4, crashes_at(70)), "inconclusive"),
        (trial(1e-4, goes_nan(70)), "inconclusive"),
        (trial(0.2, goes_nan(70)), "recommended"),
    ],
    ids=["a crash", "a NaN far below the limit", "a NaN above it"],
)
def test_an_odd_failure_that_the_budget_left_unexplained_withdraws_the_answer(
    tmp_path, failure, status
):
    sweep, _ = sweep_of(tmp_path, limit_at(0.1), [*bracketing(0.1), failure])
    sweep.triage.undiagnosed.append(failure)
    conclusion, runs = Conclusion(), Tally(runs=2, failures=0, steps=500, risk_upper_95=0.78)
    conclusion.recommend(CELL.at(0.01).to_dict(), runs, None, None)
    conclude(sweep, conclusion)
    assert conclusion.status == status
    assert (f"Trial {failure.number} may show a fault" in conclusion.reason) == (
        status != "recommended"
    )


@pytest.mark.parametrize(("longer_end", "is_warned"), [(4.95, True), (4.0, False)])
def test_runs_that_end_alike_at_any_rate_are_warned_of_until_one_gets_further(
    longer_end, is_warned
):
    trials = [trial(4.0**-n, finished(curve(6.2, *[5.1] * 4, seed=n))) for n in range(5)]
    trials.append(
        trial(0.01, finished(curve(6.2, 5.1, longer_end, longer_end, steps=300)), steps=300)
    )
    said = " ".join(remarks.warnings(evidence_of(trials), Conclusion()))
    assert ("at almost any learning rate" in said) is is_warned


def test_what_later_runs_put_too_close_to_the_limit_is_no_longer_offered(tmp_path):
    sweep, _ = sweep_of(tmp_path, limit_at(0.1), bracketing(0.1))
    conclusion, runs = Conclusion(), Tally(runs=2, failures=0, steps=500, risk_upper_95=0.78)
    conclusion.recommend(CELL.at(0.08).to_dict(), runs, None, None)
    fixes = [Fix(**dict(runs), change={"lr": lr}) for lr in (0.08, 0.002)]
    conclusion.baseline = BaselineVerdict(
        **dict(runs), settings=CELL.at(0.5).to_dict(), verdict="no_go", reason="", fixes=fixes
    )
    conclude(sweep, conclusion)
    assert conclusion.recommended is None and "too close" in conclusion.reason
    assert [fix.change["lr"] for fix in conclusion.baseline.fixes] == [0.002]
    assert "too close" in conclusion.baseline.partial_fixes[0].shortfall
