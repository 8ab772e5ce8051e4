"""A slow start has used up the default budget, and then the first pick is turned down."""

from synthetic import CELL, curve, finished, sweep_of

from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind
from stabsearch.sweep.conclusion import conclude
from stabsearch.sweep.confirm import price_of_confirmation
from stabsearch.sweep.race import race_spec
from stabsearch.sweep.recommend import recommend

RACE = {4e-4: 5.45, 1e-3: 5.32, 2.5e-3: 5.28, 6.6e-3: 5.26, 1.7e-2: 5.8}


def recommended(folder, *, most_turned_down):
    """The conclusion, and the rates that were confirmed or turned down."""
    picks = []

    def answer(spec):
        final = RACE.get(spec.settings.lr, 5.28)
        if spec.kind is Kind.CONFIRM:
            picks.append(spec.settings.lr)
            final = 5.8 if len(picks) <= most_turned_down else 5.28
        return finished(curve(6.8, final, final, steps=spec.steps), input_gain=6.0 - final)

    # With no length of a trial given, the default budget applies.
    sweep, _ = sweep_of(folder, answer, job_steps=1500, trial_steps=None)
    sweep.budget.open(sweep.plan)
    sweep.run_affordable([race_spec(sweep, CELL.at(lr), 200) for lr in RACE])
    with sweep.budget.on_top():
        sweep.budget.spent += sweep.budget.left - 1.1 * price_of_confirmation(sweep, CELL)
    recommend(sweep, CELL, conclusion := Conclusion(), has_fallback=False)
    conclude(sweep, conclusion)
    return conclusion, picks


def test_the_default_budget_pays_to_confirm_a_second_pick(tmp_path):
    conclusion, (first, second) = recommended(tmp_path, most_turned_down=1)
    assert conclusion.recommended["lr"] == second < first


def test_no_third_pick_is_paid_for_and_the_best_guess_lies_below_the_two(tmp_path):
    conclusion, (_, second) = recommended(tmp_path, most_turned_down=10)
    assert conclusion.recommended is None
    assert conclusion.forecast.lr_unconfirmed < second
