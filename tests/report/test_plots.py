"""What the plots and the three forms of the report say, on made-up trials."""

import math
import re
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import CELL, bracketing, curve, finished, goes_nan, plan_of, trial

from stabsearch.core.command import COMMAND_DEVICE
from stabsearch.core.facts import Facts
from stabsearch.core.summary import BaselineVerdict, Conclusion, Diagnosis
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.report.document import Section
from stabsearch.report.page import render_page, render_sections, render_trial
from stabsearch.report.plots.chart import Chart, Line, Mark, Plot, Scale, value_scale
from stabsearch.report.plots.curves import CURVE_POINTS, thinned
from stabsearch.report.plots.race import race_plot
from stabsearch.report.terminal import render_text
from stabsearch.service.models import Sweep
from stabsearch.service.views import sweep_view, trial_view
from stabsearch.store.format_1 import migrated_record
from stabsearch.store.journal import Journal
from stabsearch.store.records import record_of, trial_of
from stabsearch.sweep.summarise import summarise


@pytest.fixture
def summary_of(tmp_path):
    def store(trials, space=None, **conclusion):
        journal = Journal(tmp_path, writable=True)
        journal.plan, journal.facts = plan_of(space), Facts(notes=["A note."])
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
    page = soup(render_page(summary_of([*bracketing(0.02), trial(0.05, blown)])))
    figure = page.select_one("#plot-curves figure")
    assert "up to 2.6e15" in figure.select_one(".off-scale").text
    top = frame_of(figure)[0]
    assert {height_of(arrow) < top for arrow in figure.select(".arrow")} == {True}
    for line in figure.select(".line"):
        heights = [float(y) for y in re.findall(r" ([\d.]+)", line["d"])]
        assert min(heights, default=top) >= top and heights.count(top) <= 1  # no plateau is drawn


def test_a_run_that_failed_does_not_flatten_the_curves_that_were_raced(summary_of):
    climbed = replace(finished(curve(2.3, 2.3, 20)), outcome=Outcome.DIVERGED)
    (chart,) = race_plot(summary_of([*bracketing(0.02), trial(0.05, climbed)])).charts
    assert chart.y.high < 4


def test_the_race_shows_the_pick_and_the_failures_and_says_why_a_leader_was_passed_over(summary_of):
    pick = trial(0.001, finished(curve(2.3, 1.0, 0.8)))
    counts = {"runs": 1, "failures": 0, "steps": 100, "risk_upper_95": 0.95}
    answer = {"status": "recommended", "recommended": pick.spec.settings.to_dict()}
    answer["forecast"] = {"steps": 1000, "params": {}, "cell": CELL.to_dict(), "lr_best": 0.0015}
    plot = race_plot(summary_of([*bracketing(0.02), pick], **answer, confirmation=counts))
    lines = {i.label: i.style for i in plot.charts[0].items if isinstance(i, Line)}
    assert lines["the pick: lr 1e-3"] == "curve pick"
    crosses = [item.label for item in plot.legend if isinstance(item, Mark)]
    assert crosses == ["lr 2.38e-2, NaN at step 20", "lr 4e-2, NaN at step 20"]
    assert len(lines) == 5 and "A higher rate leads in runs this short" in plot.caption


def test_every_warmup_has_its_label(summary_of):
    warmups = [0, 2, 4, 8, 16, 24, 32, 40]
    summary = summary_of(bracketing(0.02), space={"warmup_steps": warmups})
    labels = soup(render_page(summary)).select("#plot-map figure .tick.y")
    assert [int(label.text) for label in labels] == warmups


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
    assert "unproven" in figure.text and figure.select('a[href="#trial-14"]')


def test_a_trial_shows_its_clipping_and_only_advice_that_holds_for_it(summary_of):
    trials = [trial(1.0, goes_nan(step), max_grad_norm=2.0) for step in (5, 9)]
    trials.append(trial(1.0, goes_nan(12), max_grad_norm=2.0, warmup_steps=20))
    shared = Diagnosis(
        cause="warmup",
        fixable_by_settings=True,
        advice="Lengthen the warmup to 15 steps.",
        phase="loss",
        step=5,
        trial=0,
        trials=[0, 1, 2],
    )
    summary = summary_of(trials, diagnoses=[shared])
    own, alike, longer = (soup(render_trial(summary, row)).text for row in summary.trials)
    assert "Seen in trial 0, at step 5, in the loss." in own and "to 15 steps" in own
    assert "Ended at step 9" in alike and "Trial 0 failed in the same way" in alike
    assert "has not been replayed" in longer and "to 15 steps" not in longer
    assert "max_grad_norm 2.0" in longer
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
    on_page = soup(page["answer"] + page["report"]).text.split()
    assert file.body.text.split() == [summary.name, *on_page]
    assert soup(page["answer"]).get_text(" ").replace(" ,", ",").split() == text.split()
    assert text.startswith("Launch with    lr 2.5e-3, warmup 0, fp32, batch 32\n")
    assert "A <b>warning." in text and "A note." in text and "held-out data" not in text
    verbose = render_text(summary, None, verbose=True).plain
    assert verbose.startswith(text) and "held-out data" in verbose and "held-out data" in file.text
    assert re.search(r"for a job of 1,000 steps\. 20\d\d-\d\d-\d\d", verbose)


def test_a_job_of_unknown_length_is_not_said_to_be_tested_whole(summary_of):
    trials = bracketing(0.02)
    counts = {"runs": 3, "failures": 0, "steps": 100, "risk_upper_95": 0.6}
    answer = {"status": "recommended", "recommended": trials[0].spec.settings.to_dict()}
    summary = summary_of(trials, **answer, confirmation=counts)
    summary.knows_length = False
    text = render_text(summary, None).plain
    assert "a job of 1,000 steps is safe" in text and "the job's cost" not in text
