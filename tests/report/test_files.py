import csv
import io
import json
import re
from itertools import pairwise

import pytest
import yaml
from inline import faults, search

import stabsearch as ss
from stabsearch.driver import read_summary
from stabsearch.report.files import render_csv

HOSTILE = ["=cmd|' /C calc'!A0", "<script>alert(1)</script> $\\frac$ [bold]\x1b[2J"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    def build(trial, *, label):
        return faults.workload(faults.mlp(), max_grad_norm=len(label))

    space = {"warmup_steps": [0, 10], "params": {"label": HOSTILE}}
    return search(build, tmp_path_factory.mktemp("sweep"), space=space, budget={"trials": 14})


def test_the_json_is_strict_and_has_the_contracts_fields(result):
    text = (result.folder / "report.json").read_text()
    report = json.loads(text, parse_constant=pytest.fail)
    assert (report["format"], report["status"]) == (1, "recommended")
    assert set(report["recommended"]) == {"lr", "warmup_steps", "precision", "batch_size", "params"}
    assert {"runs", "failures", "steps", "risk_upper_95"} <= set(report["confirmation"])
    for entry in report["region"]:
        assert entry["lr_limit_low"] < entry["lr_limit"] < entry["lr_limit_high"]
    items = [steps for name, steps in report["cost"].items() if name.endswith("_steps")]
    assert sum(items) == report["cost"]["steps"]
    assert yaml.safe_load((result.folder / "recommended.yaml").read_text()) == report["recommended"]


def test_the_page_leads_with_the_answer_and_loads_nothing(result):
    page = (result.folder / "report.html").read_text()
    parts = ["Launch with", "Not tested", "How each learning rate", "Where the job is", "The runs"]
    starts = [page.index(part) for part in parts]
    assert sorted(starts) == starts
    assert all("<svg" in page[start:end] for start, end in pairwise(starts[2:]))
    assert not re.search(r'(src|href)="(?!#)|url\((?!#)|@import', page)


def test_users_text_stays_text(result):
    page = (result.folder / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "\x1b" not in result.verbose()
    with (result.folder / "trials.csv").open(newline="") as file:
        labels = {row["params.label"] for row in csv.DictReader(file)}
    assert labels == {"'" + HOSTILE[0], HOSTILE[1]}


@pytest.mark.parametrize("start", [*"=+-@\t\r", " =", "\n=", "\xa0+", "\uff1d"])
def test_no_cell_of_the_csv_is_a_formula(result, start):
    summary, text = read_summary(result.folder), start + 'SUM(1,"2")\r\n=3'
    changes = {"params": {text: text, "shift": -2}, "detail": text, "first_loss": -0.5}
    summary = summary.model_copy(update={"trials": [summary.trials[0].model_copy(update=changes)]})
    (row,) = csv.DictReader(io.StringIO(render_csv(summary), newline=""))
    assert all(name[0].isalpha() for name in row)
    assert row["params." + text] == row["detail"] == "'" + text
    assert (row["params.shift"], row["first_loss"]) == ("-2", "-0.5")


def test_load_gives_tables(result):
    loaded = ss.load(result.folder)
    assert list(loaded.trials.number) == list(range(loaded.cost.trials))
    assert loaded.region.shape[0] == 4
    assert loaded.recommended["lr"] == loaded.recommended.lr
