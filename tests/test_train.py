"""`ss.train` runs the job that was tested."""

import math

import pytest
import torch
from inline import InlineExecutor, check, faults, search

import stabsearch as ss
from stabsearch.guard import whole_job
from stabsearch.runners.factory.loop import run_trial

QUICK = {"budget": {"trials": 8}}


@pytest.fixture(autouse=True)
def without_workers(monkeypatch):
    monkeypatch.setattr("stabsearch.driver.open_executor", InlineExecutor)


def build(trial, *, width=8):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 4)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.job_steps)
    return faults.workload(model, optimizer=optimizer, scheduler=scheduler, max_grad_norm=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
def test_its_losses_are_a_trials_with_the_params_clipping_and_schedule(
    tmp_path, monkeypatch, precision
):
    space = {"warmup_steps": 0, "precision": precision, "params": {"width": 24}}
    result = search(build, tmp_path, space=space, **QUICK)
    specs, losses = [], []
    train_job = whole_job.train_job
    monkeypatch.setattr(
        whole_job, "train_job", lambda *given: specs.append(given[1]) or train_job(*given)
    )
    job = ss.train(result, on_step=lambda step, loss, job: losses.append(loss))
    assert specs[0].settings.to_dict() == result.recommended
    assert losses == pytest.approx(run_trial(build, specs[0], torch.device("cpu")).losses, rel=1e-6)
    assert (job.model[0].out_features, int(job.model[1].num_batches_tracked)) == (24, 120)


def test_a_bad_batch_is_rewound(tmp_path):
    def unlucky(trial):
        steps = iter(range(1, 10**6))

        def loss(model, batch):
            return faults.cross_entropy(model, batch) * (math.nan if next(steps) == 150 else 1)

        return faults.workload(faults.mlp(), loss=loss)

    lengths = {"job_steps": 200, "confirm": {"runs": 2, "steps": 60}, "scan": False}
    result = check(unlucky, tmp_path, baseline={"lr": 0.01}, **lengths)
    steps = []
    job = ss.train(tmp_path, target=unlucky, on_step=lambda step, loss, job: steps.append(step))
    assert result.baseline.verdict == "go" and set(range(1, 201)) - set(steps) == {150}
    assert faults.cross_entropy(job.model, faults.points()) < 0.3


def test_a_step_whose_losses_share_a_graph_is_trained(tmp_path):
    def shared(trial):
        model = faults.mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)

        def step(ctx, batch):
            loss = faults.cross_entropy(model, batch)
            for _ in range(2):
                ctx.backward(loss / 2, optimizer)
            ctx.update(optimizer)

        return faults.workload(model, loss=None, step=step, optimizer=optimizer)

    job = ss.train(check(shared, tmp_path, baseline={"lr": 0.01}))
    assert faults.cross_entropy(job.model, faults.points()) < 0.3


def test_another_job_is_refused(tmp_path, monkeypatch):
    result = search(faults.healthy, tmp_path, space={"warmup_steps": 0}, **QUICK)
    with pytest.raises(ss.StabsearchError, match="Pass it again"):
        ss.train(tmp_path)
    with pytest.raises(ss.StabsearchError, match=r"not the job that was tested.*factory"):
        ss.train(tmp_path, target=build)
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.Tanh)
    with pytest.raises(ss.StabsearchError, match=r"not the job that was tested.*other losses"):
        ss.train(result)
