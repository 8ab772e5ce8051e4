"""What the plots and the three forms of the report say, on made-up trials."""

import math
import re
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import bracketing, curve, finished, goes_nan, learns, plan_of, trial

from stabsearch.core.command import COMMAND_DEVICE
from stabsearch.core.facts import Facts
from stabsearch.core.summary import BaselineVerdict, Conclusion, Diagnosis
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.report.document import Section
from stabsearch.report.page import render_page, render_sections, render_trial
from stabsearch.report.plots.chart import Band, Chart, Line, Mark, Plot, Scale, value_scale
from stabsearch.report.plots.curves import CURVE_POINTS, thinned
from stabsearch.report.plots.loss_by_rate import loss_by_rate_plot
from stabsearch.report.terminal import render_text
from stabsearch.service.models import Sweep
from stabsearch.service.views import sweep_view, trial_view
from stabsearch.store.format_1 import migrated_record
from stabsearch.store.journal import Journal
from stabsearch.store.records import record_of, trial_of
from stabsearch.sweep.summarise import summarise


@pytest.fixture
def summary_of(tmp_path):
    def store(trials, **conclusion):
        journal = Journal(tmp_path, writable=True)
        journal.plan, journal.facts = plan_of(), Facts(notes=["A note."])
        journal.conclusion = Conclusion(**conclusion)
        for each in trials:
            journal.finish(journal.start(each.spec), each.result)
        return summarise(journal)

    return store


def soup(html):
    return BeautifulSoup(str(html), "html.parser")


def height_of(shape):
    return float(re.search(r" (\S+)\)", shape["transform"])[1])


def frame_of(figure):
    return tuple(
        map(float, re.match(r"M\S+ (\S+)V(\S+)H", figure.select_one(".axis")["d"]).groups())
    )


def test_what_lies_off_the_scale_is_drawn_beyond_it_and_named(summary_of):
    blown = replace(finished([2.3, 40, *[2.6e15] * 5]), outcome=Outcome.DIVERGED)
    page = soup(
        render_page(summary_of([*bracketing(0.02), trial(4e-6, learns()), trial(0.05, blown)]))
    )

    (figure,) = page.select("#plot-map figure")
    (arrow,) = figure.select(".arrow")
    assert height_of(arrow) > frame_of(figure)[1]
    assert "lr 4e-6" in arrow.parent.title.text and "off the scale" in arrow.parent.title.text
    assert figure.select_one(".off-scale").text == "Off the scale: down to 4e-6."

    figure = page.select_one("#plot-curves figure")
    assert "up to 2.6e15" in figure.select_one(".off-scale").text
    top = frame_of(figure)[0]
    for line in figure.select(".line"):
        heights = [float(y) for y in re.findall(r" ([\d.]+)", line["d"])]
        assert min(heights) >= top and heights.count(top) <= 1  # it leaves, and no plateau is drawn
    assert len(figure.select(".mark.nonfinite")) == 6


def test_the_good_zone_holds_only_safe_rates_that_learnt_nearly_as_well_as_any(summary_of):
    slow = trial(1e-4, finished(curve(2.3, 1.6)))
    summary = summary_of([*bracketing(0.02), slow])
    good, failing = (i for i in loss_by_rate_plot(summary).charts[0].items if isinstance(i, Band))
    assert (good.left, good.right) == (0.0025, summary.region[0].lr_safe)
    assert (failing.left, failing.right) == (summary.region[0].lr_limit, None)


FINITE = st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(FINITE | st.sampled_from([0.0, 1.0, 1 + 1e-9, 2.301, 2.302]), min_size=1, max_size=5)
)
def test_every_axis_has_numbers_and_every_point_is_on_it_or_marked_as_off_it(values):
    scale = value_scale("loss", values)
    names = list(scale.ticks.values())
    assert 2 <= len(set(names)) == len(names) <= 12
    items = [Mark(x=1, y=y, style="stable") for y in values]
    items.append(Line(style="curve", trial=1, points=list(enumerate(values))))
    chart = Chart("", Scale("step", 0, 5), scale, items)
    html = render_sections([Section("", [Plot("p", [chart])])])
    assert not re.search(r"nan|inf", html)
    top, bottom = frame_of(figure := soup(html))
    marks = figure.select("figure .mark.stable")
    for value, mark in zip(values, marks, strict=True):
        is_inside = scale.low <= value <= scale.high
        assert (top <= height_of(mark) <= bottom) == is_inside == ("arrow" not in mark["class"])


def test_a_value_that_was_not_logged_is_no_nan_and_a_sparse_log_keeps_its_steps(summary_of):
    result = TrialResult(steps=100, device=COMMAND_DEVICE, logged_steps=[25, 50, 75, 100])
    result.curves = {"loss": [2.0, 1.0, 0.5, 0.4], "accuracy": []}
    result.record("grad_norm", 1, 3.0)
    result.record("grad_norm", 3, math.inf)
    view = trial_view(summary_of([trial(0.01, result)]), 0)
    assert view["curves"]["grad_norm"] == [(50, 3.0), (100, None)]
    figures = soup(view["html"]).select("figure")
    assert [len(figure.select(".nonfinite")) for figure in figures] == [0, 1]

    record = record_of(
        trial(0.01, replace(result, curves=result.curves | {"grad_norm": [None] * 4}))
    )
    del record["result"]["nonfinite"], record["result"]["logged_steps"]
    older = trial_of(0, migrated_record(record)).result
    assert (older.points("grad_norm"), older.points("loss")[0]) == ([], (25, 2.0))


def test_a_long_curve_keeps_its_spike_its_dip_and_its_nan():
    curve = [1.0] * 10_000
    curve[4321], curve[77], curve[-1] = 50.0, 0.1, None
    points = thinned(list(enumerate(curve, start=1)))
    assert len(points) <= CURVE_POINTS
    assert {(4322, 50.0), (78, 0.1), (10_000, None)} <= set(points)


@pytest.mark.parametrize("change", [{"warmup_steps": 7}, {"batch_size": 8}], ids=str)
def test_your_config_is_marked_though_it_is_off_the_grid(summary_of, change):
    own = trial(0.5, goes_nan(9), **change)
    counts = {"runs": 1, "failures": 1, "steps": 100, "risk_upper_95": 1}
    verdict = BaselineVerdict(
        settings=own.spec.settings.to_dict(), verdict="no_go", reason="", **counts
    )
    page = soup(render_page(summary_of([*bracketing(0.02), own], baseline=verdict)))
    (mark,) = page.select("#plot-map .mark.yours")
    figure = mark.find_parent("figure")
    assert "not mapped" in figure.text and figure.select('a[href="#trial-14"]')


def test_a_trial_shows_its_clipping_and_never_takes_another_trials_step_for_its_own(summary_of):
    trials = [trial(1.0, goes_nan(step), max_grad_norm=2.0) for step in (5, 9, 12)]
    shared = Diagnosis(
        cause="warmup", fixable_by_settings=True, advice="", step=5, trial=0, trials=[0, 1]
    )
    summary = summary_of(trials, diagnoses=[shared])
    own, alike, other = (soup(render_trial(summary, row)) for row in summary.trials)
    assert own.select(".subject")[1].text == "trial 0, step 5"
    assert [each.text for each in alike.select(".subject")] == [own.select_one(".subject").text]
    assert "Ended at step 9" in alike.text and "Trial 0 failed in the same way" in alike.text
    assert "has not been replayed" in other.text and "max_grad_norm 2.0" in other.text
    assert "max_grad_norm 2.0" in soup(render_page(summary)).select_one("#trial-2").text


def test_the_terminal_the_file_and_the_page_say_the_same(summary_of):
    trials = bracketing(0.02)
    counts = {"runs": 3, "failures": 0, "steps": 100, "risk_upper_95": 0.6}
    answer = {"status": "recommended", "recommended": trials[0].spec.settings.to_dict()}
    summary = summary_of(
        trials, **answer, confirmation=counts, reason="", warnings=["A <b>warning."]
    )
    file, text = soup(render_page(summary)), render_text(summary, None).plain
    page = sweep_view(Sweep.model_construct(id="a", state="done"), summary, None)
    assert file.body.text.split() == [
        *f"{summary.name} {page['byline']}".split(),
        *soup(page["answer"] + page["report"]).text.split(),
    ]
    assert "stabsearch launch FOLDER" in file.select("p")[-2].text
    said = [each.text for each in file.select(".answer :is(h3, .subject, li)")]
    assert {"Recommended", "Cost", "Not tested", "A note.", "A <b>warning."} <= set(said)
    assert [line for line in said if line not in text] == []
    assert re.search(r"for a job of 1,000 steps\. 20\d\d-\d\d-\d\d", page["byline"])
