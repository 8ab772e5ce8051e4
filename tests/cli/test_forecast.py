"""`stabsearch forecast`, on tables whose best rate and limit are known."""

import json
import math

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

from stabsearch.cli.main import commands

RATES = [2.0**octave for octave in range(-13, -3)]
AT = ["--at", "size=2048", "--at", "steps=100000"]


def best(size, steps):
    return 4e-3 * (size / 128) ** -1 * (steps / 2000) ** -0.2


def rows(sizes=(128, 256, 512), rates=RATES, failure="nan"):
    """Runs fail above six times the best rate."""
    return [
        [lr, failure if lr > 6 * best(s, t) else 3 + 0.02 * math.log2(lr / best(s, t)) ** 2, s, t]
        for s in sizes
        for t in (2000, 8000, 32_000)
        for lr in rates
    ]


def table(header="lr,loss,size,steps", spell=str, **options):
    separator = next(each for each in ",;\t" if each in header)
    return "\n".join([header, *(separator.join(map(spell, row)) for row in rows(**options))])


@pytest.fixture
def forecast(tmp_path):
    def run(text, *words, encoding="utf-8"):
        (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
        return CliRunner().invoke(
            commands, ["forecast", str(tmp_path / "runs.csv"), *(words or [*AT, "--json"])]
        )

    return run


def test_the_best_rate_and_the_limit_are_forecast_with_intervals(forecast):
    found, truth = json.loads(forecast(table()).stdout), best(2048, 100_000)
    assert (found["steps"], found["params"], found["warnings"]) == (100_000, {"size": 2048}, [])
    assert abs(math.log2(found["lr_best"] / truth)) < 0.4
    assert found["lr_best_low"] < truth < found["lr_best_high"]
    assert found["lr_limit_low"] < 6 * truth < found["lr_limit_high"]
    text = forecast(table(), *AT).stdout
    assert "size 2,048, steps 100,000" in text and "Backtest: " in text


@pytest.mark.parametrize("sizes", [(64, 128, 256), (256,)])
def test_the_plot_is_written_against_the_sizes_or_the_lengths(forecast, tmp_path, sizes):
    rows = [
        f"{lr},{2 + math.log2(lr / best(size, steps)) ** 2 / 50},{size},{steps}"
        for size in sizes
        for steps in (1000, 4000)
        for lr in (best(size, steps) * 2**octaves for octaves in range(-2, 3))
    ]
    at = ["--at", "steps=100000", *(["--at", "size=2048"] if sizes[1:] else [])]
    text, page = "\n".join(["lr,loss,size,steps", *rows]), tmp_path / "plots/forecast.html"
    assert forecast(text, *at, "--out", str(page)).exit_code == 0
    figure = BeautifulSoup(page.read_text(), "html.parser").select_one("#plot-forecast figure")
    assert len(figure.select(".mark.best.hollow")) == (3 if sizes[1:] else 2)
    assert (
        "size (the job has 2,048)" if sizes[1:] else "steps (the job has 100,000)"
    ) in figure.text
    assert "must end in .html" in forecast(text, *at, "--out", "plot.png").output


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table("LR;Loss;Size;Steps", lambda value: str(value).replace(".", ",")), "cp1252"),
        (table("Learning Rate\tloss\tsize\tsteps"), "utf-16"),
        ("Our runs, March\n\n" + table().replace("\n", "\r\n,,,\r\n"), "utf-8-sig"),
        (table().replace(",32000", ",32k").replace(",8000", ',"8,000"'), "utf-8"),
        (table(spell=lambda value: f'"{value}"', failure=""), "utf-8"),
        ("run," + table().replace("\n", "\na,") + "\nTotal,1,300,9000,900000", "utf-8"),
        ("State,note," + table().replace("\n", "\nFinished.,a\0b,"), "utf-8"),
        ("note," + table().replace("\n", "\n学習率、最大,"), "shift_jis"),
        (table(failure=10.8), "utf-8"),
        (table(failure="Infinity"), "utf-8"),
    ],
)
def test_tables_as_people_save_them_read_alike(forecast, text, encoding):
    assert forecast(text, encoding=encoding).stdout == forecast(table()).stdout


def test_no_rate_is_offered_at_which_a_smaller_model_failed(forecast):
    dead = "".join(f"\n{lr},nan,1024,32000" for lr in (4e-5, 1e-3))
    found = json.loads(forecast(table() + dead).stdout)
    assert (
        found["lr_best"] < found["lr_limit"] <= 4e-5 and "Every run failed" in found["warnings"][0]
    )


def test_a_lost_run_that_larger_jobs_contradict_moves_nothing(forecast):
    clean, lost = (json.loads(forecast(table() + row).stdout) for row in ("", "\n2e-4,,256,5000"))
    assert (lost["lr_best"], lost["lr_limit"]) == (clean["lr_best"], clean["lr_limit"])


def with_status(name="State", word="finished"):
    return f"{name}," + table().replace("\n", f"\n{word},")


@pytest.mark.parametrize("loss", ["", "NaN", "2.0", "9.7"])
@pytest.mark.parametrize(
    ("name", "done", "other"),
    [
        ("State", "finished", "crashed"),
        ("State", "finished", "running"),
        ("status", "FINISHED", "KILLED"),
        ("state", "COMPLETE", "PRUNED"),
        ("Run Status", "TERMINATED", "ERROR"),
        ("status", "done", "terminated"),
        ("status", "", "not completed"),
    ],
)
def test_runs_that_did_not_finish_are_left_out_and_counted(forecast, name, done, other, loss):
    more = "".join(f"\n{other},{lr},{loss},512,32000" for lr in (1e-5, 3e-4, 4e-4))
    found = json.loads(forecast(with_status(name, done) + more).stdout)
    (note,) = found["warnings"]
    assert found | {"warnings": []} == json.loads(forecast(table()).stdout)
    assert f"left out: 3 {other.lower()}" in note
    assert ("3 of them have a loss that is not finite" in note) is (loss == "NaN")


@pytest.mark.parametrize("word", ["diverged", "NaN", "failed: loss was nan", "non-finite"])
def test_a_status_that_says_diverged_is_a_failure_whatever_the_last_loss(forecast, word):
    marked = [
        f"{word},{lr},2.5,{size},{steps}" if loss == "nan" else f"ok,{lr},{loss},{size},{steps}"
        for lr, loss, size, steps in rows()
    ]
    text = "\n".join(["status,lr,loss,size,steps", *marked])
    assert forecast(text).stdout == forecast(table()).stdout


@pytest.mark.parametrize("name", ["mean", "Total", "sum", "average", "mean-pool", "total_lr"])
def test_a_run_may_be_named_like_a_total(forecast, name):
    assert forecast(with_status("pooling", name)).stdout == forecast(table()).stdout


@pytest.mark.parametrize(("label", "divisor"), [("Total", 1), ("Mean", 30)])
def test_a_row_that_adds_up_the_others_is_no_run(forecast, label, divisor):
    own = rows(sizes=[128], failure=11)
    total = ",".join(str(sum(column) / divisor) for column in zip(*own, strict=True))
    text = "run," + table(sizes=[128], failure=11).replace("\n", "\na,")
    assert forecast(f"{text}\n{label},{total}").stdout == forecast(text).stdout


def test_columns_are_mapped_by_name(forecast):
    names = ["--column", "size=d_model", "--column", "loss=eval/loss", *AT, "--json"]
    assert forecast(table("lr,eval/loss,d_model,steps"), *names).stdout == forecast(table()).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table(sizes=(128, 256)), "Too few sizes"),
        (table(sizes=(1, 2, 4), rates=[2**n for n in range(-6, 3)]), "in the same units"),
        (table(rates=RATES[:3]), "at the edge of the grid: the highest"),
        (table() + "\n0.001,3.1,,2000", "left out: line 92"),
        (table() + "\n" + table(), "distinct settings"),
    ],
)
def test_what_a_table_cannot_show_is_said(forecast, text, words):
    assert words in forecast(text, *AT).stdout


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("", AT, "it is empty"),
        ("PK\3\4\0\0", AT, "Save it as CSV"),
        (table("lr,val_loss,size,steps"), AT, "Did you mean 'val_loss'?"),
        (table() + "\nfast,3,128,2000", AT, "line 92: lr 'fast' is not a number"),
        (table().replace(",32000", ",32.000"), AT, "is ambiguous. Write 32000"),
        (table().replace(",32000", ",32,000"), AT, "more fields than the header"),
        (table(), AT[:2], "The runs differ in steps"),
        (table(), [*AT, "--at", "batch_size=8"], "the table has no such column"),
        (table(), ["--at", "sise=8"], "Did you mean 'size'?"),
        (with_status(word="running"), AT, "no run has finished"),
        ("lr,loss,status\n0.1,2,fertig\n0.2,1,fertig\n0.4,nan,diverged", [], "status (2 fertig)"),
        (table(rates=RATES[:1]), AT, "Add runs at other rates"),
    ],
)
def test_a_bad_table_is_refused_with_its_fix(forecast, text, words, message):
    done = forecast(text, *words)
    assert done.exit_code == 2 and message in done.stderr
