"""A report cannot contradict itself. Each property is held against the same generated sweeps."""

import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from report.generated import generated_sweep

from stabsearch.core.settings import Cell, Settings, format_rate
from stabsearch.report.document import Document
from stabsearch.report.files import report_fields
from stabsearch.report.focus import rates_for_job
from stabsearch.report.page import render_page, render_trial
from stabsearch.report.plots.chart import Band, Mark
from stabsearch.report.plots.region import region_plot
from stabsearch.report.terminal import render_text

RATE = r"\b\d(?:\.\d+)?e-\d+"
FOLDER = Path("runs/first")


# The last four each showed a contradiction, among 450.
@pytest.fixture(scope="module", params=[*range(12), 28, 43, 83, 94])
def summary(request, tmp_path_factory):
    return generated_sweep(request.param, tmp_path_factory.mktemp("sweep"))


def cells_of(summary):
    own = [Settings.from_dict(summary.baseline.settings).cell] if summary.baseline else []
    return {*(entry.cell for entry in summary.region), *summary.horizons, *own}


def test_a_cell_has_one_safe_rate_and_one_limit(summary):
    stated = [(e.cell, e.lr_safe, e.lr_limit_job) for e in summary.region]
    verdict = summary.baseline
    for part in [summary, *([verdict, *verdict.fixes] if verdict else [])]:
        if horizon := part.horizon:
            stated.append((Cell.from_dict(horizon.cell), horizon.lr_safe_job, horizon.lr_limit_job))
    for cell, safe, limit in stated:
        shown_safe, shown_limit = rates_for_job(summary, cell)
        assert safe in (None, shown_safe)
        assert limit in (None, shown_limit)


def test_an_estimate_lies_inside_its_interval(summary):
    def check(fields):
        for name in ("lr_best", "lr_limit"):
            if fields.get(f"{name}_low"):
                assert fields[f"{name}_low"] <= fields[name] <= fields[f"{name}_high"]

    report = report_fields(summary)
    forecast = report["forecast"] or {}
    for fields in [*report["region"], forecast, *forecast.get("lengths", [])]:
        check(fields)


def test_nothing_called_safe_lies_above_a_failure_or_the_limit(summary):
    for cell in cells_of(summary):
        safe, limit = rates_for_job(summary, cell)
        failures = [
            trial.lr
            for trial in summary.trials
            if trial.failed and Cell.of(trial) == cell == trial.job_cell
        ]
        if safe:
            assert safe < min([*failures, limit or float("inf")])


def test_what_is_offered_keeps_under_its_own_safe_rate(summary):
    for settings in summary.offered:
        assert settings.lr <= rates_for_job(summary, settings.cell)[0]


def test_a_config_that_fails_or_lacks_a_margin_is_not_called_safe(summary):
    verdict = summary.baseline
    if verdict and (verdict.failures or "too close" in verdict.reason):
        own = Settings.from_dict(verdict.settings)
        assert own.lr > (rates_for_job(summary, own.cell)[0] or 0)


def test_the_opening_names_four_rates_at_most_and_all_are_in_one_notation(summary):
    opening = render_text(summary, FOLDER).plain
    assert len(set(re.findall(RATE, opening))) <= 4
    assert opening.count("risk") <= 1
    assert not re.search(r"\b(cell|octave|miniature|interval|horizon|degraded)", opening)
    assert not re.search(
        r"lr 0\.|e-0\d", BeautifulSoup(render_page(summary), "html.parser").body.text
    )


def test_the_opening_gives_the_figures_of_the_json(summary):
    rows = {row.title: row for row in Document(summary, FOLDER).opening.rows}
    if summary.recommended:
        assert rows["Launch with"].subject.startswith(
            f"lr {format_rate(summary.recommended['lr'])},"
        )
        assert (
            rows["Stay under"].subject.split(",")[0]
            == f"lr {format_rate(summary.forecast.lr_safe)}"
        )
    assert ("Launch with" in rows) == (rows["Next"].code == "stabsearch launch runs/first")
    assert ("Launch with" in rows) == bool(summary.offered[:1] and summary.to_launch_or_fix)
    if 0 < summary.tested_steps < summary.job_steps:
        assert f"The first {summary.tested_steps:,} of" in rows["Tested"].lines[0]
        assert f"Steps {summary.tested_steps + 1:,} to" in rows["Not tested"].lines[0]
    if "Launch with" in rows:
        own = [t for t in summary.trials if t.job_settings == summary.to_launch_or_fix]
        assert summary.tested_steps == min(summary.job_steps, max(t.steps for t in own))


def test_a_mark_lies_on_its_own_cells_zones(summary):
    plot = region_plot(summary)
    by_number = {trial.number: trial for trial in summary.trials}
    for chart in plot.charts if plot else []:
        safe_zones = [i for i in chart.items if isinstance(i, Band) and i.style == "safe"]
        safe_on_row = {round(zone.top - 0.4): zone.right for zone in safe_zones}
        for mark in (item for item in chart.items if isinstance(item, Mark)):
            if mark.trial is None:
                fields = (
                    summary.baseline.settings if mark.style == "yours" else summary.to_launch_or_fix
                )
                cell = Settings.from_dict(fields).cell
            else:
                cell = by_number[mark.trial].job_cell
            assert chart.y.names[mark.y] == str(cell.warmup_steps)
            assert safe_on_row.get(mark.y) == rates_for_job(summary, cell)[0]


def test_advice_is_shown_only_beside_a_trial_that_it_applies_to(summary):
    for trial in summary.trials:
        shown = str(render_trial(summary, trial)) if trial.failed else ""
        for diagnosis in summary.diagnoses:
            if diagnosis.finding[:30] in shown and diagnosis.cause in ("warmup", "learning_rate"):
                assert f"lr {format_rate(trial.lr)}" in diagnosis.finding
                assert trial.warmup_steps < diagnosis.evidence.get("warmup_that_clears", 10**9)
