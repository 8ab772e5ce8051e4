"""Sweeps within a budget, of scripts that are passed their rate."""

import math
import sys

import pytest
from inline import search

from stabsearch.store.journal import Journal

# SCRIPT's gradient descent diverges above this rate.
LIMIT = 1.0

SCRIPT = """
import random, sys
lr, seed, steps = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
random.seed(seed)
x = [3.0] * 8
for step in range(1, steps + 1):
    errors = [each - random.gauss(0, 0.2) for each in x]
    x = [each - lr * 2 / n**2 * error for n, (each, error) in enumerate(zip(x, errors), 1)]
    print("step", step, "loss", sum(e * e / n**2 for n, e in enumerate(errors, 1)))
print("val loss", 0.1 + sum(each * each / n**2 for n, each in enumerate(x, 1)))
"""


def sweep_script(folder, *words, source=SCRIPT, share=0.1):
    (folder / "train.py").write_text(source)
    command = [sys.executable, "-S", str(folder / "train.py"), "{lr}", "{seed}", "{job_steps}"]
    return search(None, folder / "out", share=share, job_steps=20_000, command=[*command, *words])


@pytest.mark.parametrize(
    ("words", "old", "new"),
    [
        (["--warmup_iters=4000"], "", ""),
        ([], '"loss",', '"lr", lr * step / 4000, "loss",'),
    ],
    ids=["argument", "logged rate"],
)
def test_no_rate_is_recommended_from_inside_a_scripts_own_warmup(tmp_path, words, old, new):
    result = sweep_script(tmp_path, *words, source=SCRIPT.replace(old, new))
    assert (result.status, result.needed_share) == ("inconclusive", 1.4)
    assert result.cost.share_of_job <= 0.1


@pytest.mark.slow
def test_a_warmup_that_a_script_keeps_to_itself_is_read_from_inside(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
x = torch.full((8,), 3.0, requires_grad=True)
optimizer = torch.optim.SGD([x], float(sys.argv[1]))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4000))
for step in range(1, 20_001):
    loss = (x - 0.2 * torch.randn(8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    print("step", step, "loss", loss.item())
""")
    command = [sys.executable, str(tmp_path / "train.py"), "{lr}"]
    result = search(None, tmp_path / "out", share=0.004, job_steps=20_000, command=command)
    assert Journal(result.folder, writable=False).facts.own_warmup == 4000
    assert result.status == "inconclusive"


@pytest.mark.slow
def test_a_script_is_forecast_by_the_held_out_loss_in_its_log(tmp_path):
    often = SCRIPT.replace('print("val', '    if not step % 20: print("val')
    result = sweep_script(tmp_path, source=often)
    assert result.forecast.judged_by == "held_out" and result.cost.share_of_job <= 0.1
    assert abs(math.log2(result.forecast.lr_limit / LIMIT)) < 1.5
    assert result.recommended.lr <= LIMIT / 2


@pytest.mark.slow
def test_a_script_that_logs_seldom_gets_longer_trials_and_no_refusal(tmp_path):
    seldom = SCRIPT.replace('    print("step"', '    if not step % 50: print("step"')
    result = sweep_script(tmp_path, source=seldom, share="default")
    assert (result.status, result.trial_steps) == ("recommended", 200)


@pytest.mark.slow
def test_a_script_whose_loss_stops_at_one_level_at_every_rate_gets_no_recommendation(tmp_path):
    level = SCRIPT.replace(
        '"loss", sum(', '"loss", 12 + random.gauss(0, 0.1) + 0 * x[1] + x[0]**2 + 0 * sum('
    )
    result = sweep_script(tmp_path, source=level)
    assert result.status == "inconclusive" and "beyond a constant guess" in result.reason
