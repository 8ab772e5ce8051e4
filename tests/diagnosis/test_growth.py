"""Jobs whose short runs all pass, and that break later for something that grows."""

from functools import partial

import inline
import pytest
import resumed
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss

pytestmark = pytest.mark.slow


class Residual(nn.Module):
    """The last norm hides the size of the stream, so nothing holds it down."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        stream = self.down(self.up(self.stem(100 * x)))
        self.size = stream.float().square().mean().log()
        return self.head(F.layer_norm(stream.float(), [16]))


def spreading(trial, *, weight_decay=0.0):
    """A slight reward for a large stream stands in for the drift of a real model."""

    def loss(model, batch):
        return resumed.classify(model, batch) - 0.01 * (model.size - model.size.detach())

    model = Residual()
    optimizer = torch.optim.AdamW(model.parameters(), trial.lr, weight_decay=weight_decay)
    data = TensorDataset(*resumed.samples())
    return ss.Workload(model=model, data=data, loss=loss, optimizer=optimizer)


def sharpening(trial, *, clamped=False):
    """A learned log-scale climbs by the rate at every step, until its exp overflows."""
    model = resumed.network()
    model.log_scale = nn.Parameter(torch.tensor(0.0))

    def loss(model, batch):
        argument = model.log_scale.clamp(max=3.0) if clamped else model.log_scale
        scale = argument.exp()
        return resumed.classify(model, batch) - 1e-3 * (scale / scale.detach() - 1)

    return ss.Workload(
        model=model,
        data=TensorDataset(*resumed.samples()),
        loss=loss,
        optimizer=torch.optim.Adam(model.parameters(), trial.lr),
    )


def check(factory, out, job_steps, **baseline):
    return inline.check(factory, out, share="default", job_steps=job_steps, baseline=baseline)


def test_an_fp16_activation_that_will_overflow_is_no_go_and_is_cured(tmp_path):
    result = check(spreading, tmp_path, 6000, lr=0.01, precision="fp16-mixed")
    whole = inline.trial_of(spreading, lr=0.01, steps=6000, precision="fp16-mixed")
    assert whole.outcome == "nonfinite"
    assert (result.baseline.verdict, result.baseline.failures) == ("no_go", 0)
    found = result.diagnoses[0]
    assert (found.cause, found.where) == ("overflow", "down")
    assert whole.steps / 2 < found.step < 2 * whole.steps
    changes = [fix.change for fix in result.baseline.fixes]
    assert changes[0] == {"precision": "bf16-mixed"}
    assert any("weight_decay" in change.get("cures", ()) for change in changes)
    fatal = 0.01 * whole.steps / 6000
    assert all(change["lr"] < fatal for change in changes if "lr" in change)
    assert result.forecast.lr_safe < fatal


def test_with_weight_decay_the_same_job_is_a_go(tmp_path):
    factory = partial(spreading, weight_decay=0.5)
    assert check(factory, tmp_path, 6000, lr=0.01, precision="fp16-mixed").baseline.verdict == "go"


def test_an_argument_of_exp_is_followed_to_its_line(tmp_path):
    result = check(sharpening, tmp_path, 20_000, lr=0.01)
    found = result.diagnoses[0]
    assert (result.baseline.verdict, found.cause) == ("no_go", "overflow")
    assert "argument.exp()" in found.where and "Clamp" in found.advice
    assert found.step == pytest.approx(88.7 / 0.01, rel=0.25)


def test_a_clamped_argument_is_a_go(tmp_path):
    result = check(partial(sharpening, clamped=True), tmp_path, 20_000, lr=0.01)
    assert result.baseline.verdict == "go"


def test_a_sweep_recommends_no_rate_at_which_growth_would_break_the_job(tmp_path):
    result = inline.search(sharpening, tmp_path, share="default", job_steps=20_000)
    assert result.recommended.lr <= result.forecast.lr_safe < 88.7 / 20_000
    assert "overflow" in [each.cause for each in result.diagnoses]
