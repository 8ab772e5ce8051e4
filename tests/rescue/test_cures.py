"""Each cure does the same in our loop, in a loop that is not ours, and as its printed lines."""

import collections
import itertools
import math
import statistics
import textwrap
from dataclasses import replace

import inline
import pytest
import resumed
import torch

import stabsearch as ss
from stabsearch.core.attachment import Steering
from stabsearch.diagnosis.cures import CURES, cure_on
from stabsearch.instrument import patches
from stabsearch.instrument.cures import MOST_SKIPS_IN_A_ROW
from stabsearch.instrument.tap import Tap

STEPS, SPIKE = 30, 12
VALUES = {
    "skip_spikes": 4.0,
    "skip_steps": "3,12-13",
    "reset_optimizer": 5,
    "max_lr": 1e-3,
    "new_warmup": "4-9",
    "weight_decay": 0.5,
    "clip_update": 1.0,
    "fp32_module": "3",
}


def batch_at(step):
    inputs, labels = resumed.batch_at(step)
    return inputs, labels, 50.0 if step == SPIKE else 1.0


def loss_of(model, batch):
    return resumed.classify(model, batch) * batch[2]


def in_our_loop(cures, precision):
    def build(trial):
        model, optimizer = resumed.restored()
        batches = map(batch_at, itertools.count(1))
        return ss.Workload(model=model, batches=batches, loss=loss_of, optimizer=optimizer)

    result = inline.trial_of(build, steps=STEPS, cures=tuple(cures.items()), precision=precision)
    return result.losses[-1]


def in_a_plain_loop(precision, lines=None, tap=None):
    """`lines` stand in a slot of the loop. Gives the last loss."""
    model, optimizer = resumed.restored()
    if tap:  # or it would also find the models that other tests have left in this process
        tap.model = model
    names = {"model": model, "optimizer": optimizer, "batch_at": batch_at, "loss_of": loss_of}
    names |= {module.__name__: module for module in (torch, math, statistics, collections)}
    names |= {"beta2": 0.999, "eps": 1e-8, "device": torch.device("cpu")}
    slots = {"once": "", "first": "", "before": "", "update": "optimizer.step()"} | (lines or {})
    indented = {name: textwrap.indent(text, "    ") for name, text in slots.items()}
    exec(
        f"""
{slots["once"]}
for step in range(1, {STEPS + 1}):
{indented["first"]}
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled={precision != "fp32"}):
        loss = loss_of(model, batch_at(step))
    loss.backward()
{indented["before"]}
{indented["update"]}
""",
        names,
    )
    return loss_value(names["loss"])


def loss_value(loss):
    return float(loss.detach())


def under_the_tap(cures, precision):
    tap = Tap(Steering(cures=cures))
    resumed.checkpoint()
    patches.activate(tap)
    try:
        return in_a_plain_loop(precision, tap=tap)
    finally:
        patches.activate(None)
        tap.close()


def printed(name):
    code = cure_on(f"cures.{name}").code(VALUES[name])
    first, _, rest = code.partition("\n")
    return {
        "skip_spikes": {"once": first, "update": rest},
        "skip_steps": {"first": code},
        "reset_optimizer": {"once": first, "update": rest},
        "weight_decay": {"before": code},
        "fp32_module": {"once": code},
    }.get(name, {"update": code})


def test_every_cure_of_the_instrument_is_tested_here():
    assert {f"cures.{name}" for name in VALUES} == {c.axis for c in CURES if "cures." in c.axis}


@pytest.mark.parametrize("name", VALUES)
def test_all_three_agree(name):
    precision, cures = "bf16-mixed" if name == "fp32_module" else "fp32", {name: VALUES[name]}
    by_hand = in_a_plain_loop(precision, printed(name))
    assert by_hand != pytest.approx(in_a_plain_loop(precision), rel=1e-4)
    assert under_the_tap(cures, precision) == pytest.approx(by_hand, rel=1e-5)
    if precision == "fp32":  # our loop follows CUDA's rules for autocast
        assert in_our_loop(cures, precision) == pytest.approx(by_hand, rel=1e-5)
    else:
        assert in_our_loop(cures, precision) != in_our_loop({}, precision)


def test_a_module_in_fp32_is_given_back_as_it_was():
    model = resumed.network()

    def build(trial):
        batches = map(resumed.batch_at, itertools.count(1))
        return ss.Workload(model=model, batches=batches, loss=resumed.classify)

    inline.trial_of(build, steps=3, precision="bf16-mixed", cures=(("fp32_module", "3"),))
    assert "forward" not in vars(model[3])


def test_skipping_does_not_go_on_for_ever():
    def build(trial):
        workload = resumed.build(trial)
        spoilt = (replace_nan(step) for step in itertools.count(1))
        return replace(workload, batches=spoilt)

    def replace_nan(step):
        inputs, labels = resumed.batch_at(step)
        return inputs * (math.nan if step > 10 else 1.0), labels

    result = inline.trial_of(build, steps=300, cures=(("skip_spikes", 3.0),))
    assert (result.outcome, result.steps) == ("nonfinite", 11 + MOST_SKIPS_IN_A_ROW)


def test_a_skipped_step_leaves_a_loss_scale_as_it_was():
    model, optimizer = resumed.restored()
    tap = Tap(Steering(cures={"skip_spikes": 4.0}))
    patches.activate(tap)
    try:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(resumed.BAD_STEP - 3, resumed.BAD_STEP + 3):
            optimizer.zero_grad()
            scaler.scale(resumed.classify(model, resumed.batch_at(step, "nan"))).backward()
            scaler.step(optimizer)
            scaler.update()
    finally:
        patches.activate(None)
        tap.close()
    assert scaler.get_scale() == 1024
