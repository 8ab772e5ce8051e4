"""Logs that mislead: each kind, and the right answer to it."""

import math
import random

import pytest
from logs.log_forms import FORMS

from stabsearch.core.errors import StabsearchError
from stabsearch.logs import order
from stabsearch.logs.display import describe
from stabsearch.logs.health import LogJudge
from stabsearch.logs.inspection import inspect_log


def curve(start=2.4, end=0.3, steps=1000, every=10):
    noise = random.Random(0)
    return [
        (step, (end + (start - end) * math.exp(-step / 150)) * noise.gauss(1, 0.04))
        for step in range(0, steps, every)
    ]


def text(form="step {} loss {:.4f}\n", points=None):
    return "".join(form.format(*point) for point in points or curve())


def then(level, steps=range(1000, 1500, 10)):
    return curve() + [(step, level) for step in steps]


def sums(name):
    lines = []
    for epoch in range(3):
        total = 0.0
        for step, loss in curve(2.4 / (1 + epoch), steps=1500, every=1):
            total += loss
            lines += [f"epoch {epoch} step {step + 1} {name} {total:.3f}\n"] * (step % 10 == 0)
    return "".join(lines)


def average_from_zero():
    average, lines = 0.0, []
    for step, loss in curve(400, 380, every=1):
        average += (loss - average) / 20
        lines.append(f"step {step + 1} running_loss {average:.3f}\n")
    return "".join(lines)


LARGE = curve(500, 90)
BAR = "\r 10%|#  | {}/1000 [00:01<00:10, 80it/s, loss={:.1f}]"
SKIPPED = FORMS["megatron"](1, 0.0).replace("skipped iterations:   0", "skipped iterations:   1")
PERPLEXITY = [(200 * n, 12 + n, math.exp(12 + n)) for n in range(1, 11)]
SPARSE_VALIDATION = [(s, x, x if s % 70 == 60 else "nan") for s, x in curve()]
HEALTHY = {
    "a bar's first 0": BAR.format(0, 0) + text(BAR, LARGE[1:]),
    "a bar's first inf": BAR.format(0, math.inf) + text(BAR, LARGE[1:]),
    "settings": "loss_weight: 0.5\nloss: 1\n" + text(points=LARGE),
    "a partial average": "step 0 loss 50\n" + text(points=LARGE[1:]),
    "an average from 0": average_from_zero(),
    "skipped steps": SKIPPED + "".join(FORMS["megatron"](n, 11.0) for n in range(2, 60)),
    "a running sum": sums("running_loss"),
    "a quoted sample": text() + 'step 999 sample: "for the loss is nan, and loss: nan"\n',
    "a bare sample": text() + "Generated: and then the loss = nan he said\n",
    "a name": text() + "mourned the loss: Nan had gone\n",
    "a second run": text() + text(points=curve(steps=150)),
    "a second stage": text(points=curve(0.5, 0.02)) + text(points=curve(6, 4)),
    "a second run in epochs": 2
    * text("epoch {} step {} loss {:.3f}\n", [(s // 300, s, x) for s, x in curve()]),
    "filler": "step,loss,val_loss\n" + text("{},{:.3f},{}\n", SPARSE_VALIDATION),
    "test rows": "step,loss,test_acc\n" + text("{},{:.3f},\n") + "1000,,0.9\n1000,,0.8\n",
}
BROKEN = {
    "#NUM!": ("step,loss\n" + text("{},{}\n", then("#NUM!")), 1000),
    "empty cells": ("step,loss\n" + text("{},{}\n", then("", [1000, 1010])), 1000),
    "nulls": (text('{{"step": {}, "loss": {}}}\n', then("null", [1000, 1010])), 1000),
    "newest first": ("step,loss\n" + text("{},{}\n", then(50)[::-1]), 1000),
    "thousands": (text("step {} loss {:,.2f}\n", then(1234567.8)), 1000),
    "quoted thousands": ("step,loss\n" + text('{},"{:,.2f}"\n', then(4321.5)), 1000),
    "decimal commas": (text(points=then(2.9)).replace(".", ","), 1000),
    "three decimals": (text("step {} loss {:.3f}\n", then(2.9)).replace(".", ","), 1000),
    "a colon": ("Unnamed: 0,step,loss,mAP_0.5:0.95\n" + text("0,{},{},0\n", then("nan")), 1000),
    "validation": ("step,loss,val/loss\n" + text("{},1.0,{}\n", then("nan", [1000, 1010])), 1000),
    "current_steps": (text('{{"current_steps": {}, "loss": {}}}\n', then("NaN")), 1000),
    "llm.c": ("s:0 tel:9.0\n" + text("s:{} trl:{} lr:0.1 norm:2.0\n", then("nan")), 1000),
    "a GAN's terms": (text("(epoch: 1, iters: {}) D_A: 0.2 G_A: {}\n", then("nan")), 1000),
    "only climbs": (text("| {}/ 2000 batches | loss {} | ppl {:.1f}\n", PERPLEXITY), 600),
    "in a second run": (text(points=LARGE) + text(points=then(9.0)), 1000),
    "at an epoch's end": (text(points=then(9.0, [1000, 1010])) + text(points=curve(9, 9)), 1000),
    "thousands shown late": (
        text("step {} loss {:,.0f}\n", [(s, 1500 + x) for s, x in then(9e9)]),
        1000,
    ),
    "grouped steps": (text("[{:,}/10,000] loss {}\n", then("nan")), 1000),
    "an empty total": ("step,loss,aux_loss\n" + text("{},{},0.1\n", then("")), 1000),
    "a summary": (text() + "Average loss: nan\n", 990),
}
WARNED = {
    "has not come back": text(points=then(1.0)),
    "in run 1, the loss rose": text(points=then(1.0)) + text(),
    "began by growing": sums("loss"),
    "partial average": "step 0 loss 2.3\n" + text(points=curve(12, 12)[1:]),
    "last row's loss is empty": "step,loss\n" + text("{},{}\n", then("", [1000])),
    "after step 990": text() + "loss: nan\nstep 1000 loss 0.3\n",
    "rose from": text("step {} loss {} reward 9\n", then(5.0)),
    "is not falling": text() + text(points=curve(10.8, 10.8)),
    "exactly 0": text(points=[(step, 0) for step in range(9)]),
}


@pytest.fixture
def inspect(tmp_path):
    def inspect(log):
        (tmp_path / "log").write_text(log)
        return inspect_log(tmp_path / "log", LogJudge())

    return inspect


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy(inspect, kind):
    found = inspect(HEALTHY[kind])
    assert (found.alarm, found.warnings) == (None, []) and describe(found).startswith("Healthy")


@pytest.mark.parametrize("kind", BROKEN)
def test_broken(inspect, kind):
    log, step = BROKEN[kind]
    assert inspect(log).to_json()["first_bad_step"] == step


@pytest.mark.parametrize("words", WARNED)
def test_what_may_be_either_is_a_warning(inspect, words):
    found = inspect(WARNED[words])
    assert found.to_json()["healthy"] and words in found.warnings[0]
    assert "Healthy" not in describe(found)


def test_a_comma_that_could_be_either_is_noted_until_the_log_settles_it(inspect):
    log = text("step {} loss {:,.0f}\n", curve(3000, 1500))
    assert "read as a decimal point" in inspect(log).notes[0]
    settled = inspect(text("step {} loss {:,.0f}\n", curve(3000, 500)))
    assert (settled.alarm, settled.warnings, settled.notes) == (None, [], [])


def test_too_many_rows_to_reverse(inspect, monkeypatch):
    monkeypatch.setattr(order, "MAX_ROWS", 50)
    with pytest.raises(StabsearchError, match="Sort it by step"):
        inspect(BROKEN["newest first"][0])
