"""A sweep's page during an extension, on made-up trials."""

import pytest
from bs4 import BeautifulSoup
from synthetic import bracketing, goes_nan, learns, plan_of, trial

from stabsearch.core.facts import Facts
from stabsearch.core.summary import Conclusion
from stabsearch.service.models import Sweep
from stabsearch.service.views import sweep_view
from stabsearch.store.journal import Journal
from stabsearch.sweep.summarise import summarise


@pytest.mark.parametrize("fails", [False, True])
def test_the_earlier_answer_keeps_its_mark_until_a_trial_refutes_it(tmp_path, fails):
    journal, trials = Journal(tmp_path, writable=True), bracketing(0.02)
    journal.plan, journal.facts = plan_of(), Facts()
    for each in trials:
        journal.finish(journal.start(each.spec), each.result)
    journal.conclusion = Conclusion(
        status="recommended",
        recommended=trials[0].spec.settings.to_dict(),
        confirmation={"runs": 3, "failures": 0, "steps": 100, "risk_upper_95": 0.6},
    )
    earlier = summarise(journal)
    journal.clear_conclusion()
    later = trial(trials[0].lr, goes_nan(20) if fails else learns())
    journal.finish(journal.start(later.spec), later.result)

    page = sweep_view(Sweep.model_construct(id="a", state="running"), summarise(journal), earlier)
    marks = BeautifulSoup(page["report"], "html.parser").select("#plot-map figure .recommended")
    assert (bool(marks), "Do not launch it" in page["answer"]) == (not fails, fails)
    assert "1 more has run since" in page["answer"]
