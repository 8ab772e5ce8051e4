import runpy
from dataclasses import replace

import pytest
import torch
from inline import faults, spec_of

from stabsearch.core.experiment import Experiment
from stabsearch.diagnosis.worker.replay import replay


def origin_in(factory):
    spec = replace(spec_of(steps=1), experiment=Experiment(trace_step=1))
    return replay(factory, spec, torch.device("cpu"), lambda step: None).replay.origin


@pytest.mark.parametrize("name", ["time_stepper.py", "optim/losses.py"])
def test_the_name_of_the_users_file_does_not_matter(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("def loss(model, batch):\n    return model(batch[0]).log().mean()\n")
    loss = runpy.run_path(str(path))["loss"]
    origin = origin_in(lambda trial: faults.workload(faults.mlp(), loss=loss))
    assert origin.phase == "loss"
    assert origin.source == f"{path.name}:2: return model(batch[0]).log().mean()"


def test_a_nan_made_by_the_users_own_optimizer_is_the_updates():
    class Broken(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.div_(0)

    def build(trial):
        model = faults.mlp()
        return faults.workload(model, optimizer=Broken(model.parameters(), {"lr": trial.lr}))

    assert origin_in(build).phase == "update"


def test_garbage_in_the_memory_that_dropout_fills_is_no_fault():
    def loss(model, batch):
        # As dropout makes its mask, in memory that a NaN was last kept in.
        kept = torch.full_like(batch[0], torch.nan).bernoulli_(0.9)
        return model(batch[0] * kept).log().mean()

    assert origin_in(lambda trial: faults.workload(faults.mlp(), loss=loss)).operation == "log"
