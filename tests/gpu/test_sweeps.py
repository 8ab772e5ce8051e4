"""Whole sweeps, diagnoses and the guard on a device that is not the CPU."""

import math
from functools import partial

import inline
import pytest
import torch
from inline import faults

import stabsearch as ss

BASELINE = {"lr": 0.01, "warmup_steps": 0, "precision": "fp32", "batch_size": 32}
SHORT = {"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}}


def test_a_sweep_prunes_nans_and_recommends_a_rate_below_the_limit(device, tmp_path):
    space = {"lr": {"low": 0.01, "high": 1000}, "warmup_steps": 0}
    result = inline.search(
        faults.steep_regression, tmp_path, space=space, budget={"trials": 10}, **SHORT
    )
    assert result.environment["device"] != "cpu"
    assert result.status == "recommended"
    assert set(result.trials.outcome) & {"nonfinite", "diverged"}
    # Least squares on unit inputs diverges near a rate of 1.
    assert result.recommended["lr"] < 0.5 < result.region.lr_limit[0] < 2


def test_a_bad_sample_is_named(device, tmp_path):
    def build(trial):
        inputs, labels = faults.points(128)
        inputs[17] = math.nan
        return faults.workload(faults.mlp(), inputs, labels)

    result = inline.check(build, tmp_path, baseline=BASELINE, **SHORT)
    found = result.diagnoses[0]
    assert (result.baseline.verdict, found.cause, found.samples) == ("no_go", "bad_sample", [17])


def test_an_overflow_is_traced_to_its_layer(device, tmp_path):
    baseline = BASELINE | {"precision": "fp16-mixed"}
    quick = {
        "trial_steps": 8,
        "job_steps": 8,
        "confirm": {"runs": 1},
        "budget": {"trials": 2},
        "scan": False,
    }
    result = inline.check(faults.large_activations, tmp_path, baseline=baseline, **quick)
    assert (result.diagnoses[0].cause, result.diagnoses[0].where) == ("overflow", "wide")


def test_an_unexplained_failure_is_replayed_on_the_cpu(device, tmp_path):
    result = inline.check(
        partial(faults.timed_fault, at_step=3), tmp_path, baseline=BASELINE, **SHORT
    )
    found = result.diagnoses[0]
    assert (found.cause, found.step, found.evidence["on_cpu"]) == ("unknown", 3, "nonfinite")


@pytest.mark.parametrize("spoilt", ["the loss", "1.weight"])
def test_the_guard_stops_a_job_at_the_step_that_broke(device, spoilt):
    model = faults.mlp(torch.nn.BatchNorm1d(8)).to(device)
    optimizer, batch = (
        torch.optim.SGD(model.parameters(), 0.1),
        [each.to(device) for each in faults.points(32)],
    )
    guard = ss.Guard(model, optimizer)
    with pytest.raises(ss.TrainingBroke, match=spoilt) as broke:
        for step in range(1, 20):
            loss = faults.cross_entropy(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 7:
                (loss if spoilt == "the loss" else model[1].weight).detach().fill_(math.nan)
            guard.step(loss)
    assert broke.value.step == 7


def test_the_guard_rewinds_from_snapshots_that_are_off_the_device(device, tmp_path):
    model = faults.mlp(torch.nn.BatchNorm1d(8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = [each.to(device) for each in faults.points(32)]
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_every=2, snapshot_dir=tmp_path)
    held = {}
    for step in range(1, 9):
        loss = faults.cross_entropy(model, batch) * (math.nan if step == 7 else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        guard.step(loss)
        held[step] = [each.cpu().tolist() for each in model.state_dict().values()]
    assert (held[7], held[8]) == (held[4], held[5])
    assert all(each.is_cpu for each in torch.load(min(tmp_path.iterdir()))["tensors"].values())


def test_the_guards_ranks_meet_on_the_models_device(device, monkeypatch):
    devices, answers = [], {"is_initialized": True, "get_world_size": 2, "get_backend": "nccl"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda sums: devices.append(sums.device))
    ss.Guard(faults.mlp().to(device)).step(1.0)
    assert devices == [device]
