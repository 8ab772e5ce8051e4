"""Work that is slow, and no step of training, is not taken for a hang."""

import sys
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from executors.support import run, spec
from inline import faults

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import Kind
from stabsearch.diagnosis.worker.replay import replay
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.local import LocalExecutor
from stabsearch.executors.patience import Patience

STALL_SECONDS = 2


def slow(trial, *, form):
    time.sleep(STALL_SECONDS + 1)
    model = faults.mlp()
    optimizer = torch.optim.SGD(model.parameters(), trial.lr)

    def noisy(model, batch):
        return faults.cross_entropy(model, batch) + 10 * torch.randn(())

    def step(ctx, batch):
        loss = faults.cross_entropy(model, batch)
        for _ in range(2 if optimizer.state else 1):  # its graph is needed again from step 2
            ctx.backward(loss, optimizer)
        ctx.update(optimizer)
        optimizer.state[model[0].bias] = {}

    fields = {"loss": noisy} if form == "noisy" else {"loss": None, "step": step}
    return faults.workload(model, optimizer=optimizer, **fields)


@pytest.mark.slow
def test_a_slow_factory_may_be_called_again_within_a_trial(tmp_path):
    setup = WorkerSetup(
        factory=f"{__file__}:slow",
        device="cpu",
        base_dir=tmp_path,
        log_path=tmp_path / "workers.log",
        search_path=sys.path,
        stall_seconds=STALL_SECONDS,
    )
    dry_run = replace(spec(steps=3, form="retried"), kind=Kind.PREFLIGHT)
    with closing(LocalExecutor(setup, workers=1)) as executor:
        (result,) = run(executor, dry_run)
        assert (result.outcome, result.steps) == ("stable", 3), result.detail
        (noisy,) = run(executor, spec(steps=30, lr=1e-3, form="noisy"))
    assert result.dry_run.shared_weights == []
    assert noisy.losses_before, noisy.detail


def test_passes_after_the_last_step_each_give_a_sign_of_life():
    silent = [0]

    def build(trial):
        def loss(model, batch):
            silent[-1] += 1
            return faults.cross_entropy(model, batch)

        return faults.workload(faults.mlp(), loss=loss)

    ablation = replace(spec(), experiment=Experiment(ablate_layers=True))
    result = replay(build, ablation, torch.device("cpu"), lambda step: silent.append(0))
    assert (result.replay.input_use, max(silent)) == ("clear", 1)


@pytest.mark.parametrize("seconds", [40, 400])
def test_a_step_may_take_as_long_as_a_setup_did(seconds):
    """A loader that was slow to start is slow again at each epoch."""
    patience = Patience(None)
    patience.saw("setup", seconds)
    patience.saw("step", 0.2)
    assert patience.limit("step") > seconds
