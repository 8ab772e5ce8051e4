from stabsearch.core.summary import Diagnosis, TrialRow
from stabsearch.service.views import CURVE_POINTS, _diagnosis_of, _thinned


def test_a_long_curve_keeps_its_spike_and_its_nan():
    curve = [1.0] * 10_000
    curve[4321], curve[-1] = 50.0, None
    points = _thinned(curve)
    assert len(points) <= CURVE_POINTS
    assert {(4322, 50.0), (10_000, None)} <= set(points)


def test_a_trial_gets_its_own_diagnosis_or_that_of_its_kind():
    shared, own = (
        Diagnosis(cause="c", fixable_by_settings=True, advice="", trial=trial, trials=trials)
        for trial, trials in [(1, [1, 2, 3]), (2, [2])]
    )
    found = [_diagnosis_of(TrialRow.model_construct(number=n), [shared, own]) for n in (2, 3, 4)]
    assert found == [own, shared, None]
