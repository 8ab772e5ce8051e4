"""Both adapters on a device that is not the CPU."""

from dataclasses import replace

import pytest
import torch
from gpu import frameworks
from gpu.meters import waits_per_step
from inline import spec_of

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.worker.replay import replay
from stabsearch.runners.factory.loop import run_trial

SPEC = replace(spec_of(lr=0.3, steps=20, batch_size=8), validation=(3, 8))


@pytest.fixture(params=["trainer", "lightning"])
def factory(request, device):
    for package in ["accelerate", "transformers"] if request.param == "trainer" else ["lightning"]:
        pytest.importorskip(package)
    return getattr(frameworks, request.param)


def test_it_gives_the_curve_of_its_replay_on_the_cpu(factory, device):
    there = run_trial(factory, SPEC, device)
    here = replay(factory, replace(SPEC, experiment=Experiment(device="cpu")), device, id)
    assert (there.outcome, here.outcome) == (Outcome.STABLE,) * 2, there.detail + here.detail
    assert here.device == "cpu" != there.device
    assert there.losses == pytest.approx(here.losses, rel=1e-3)
    assert there.held_out_loss == pytest.approx(here.held_out_loss, rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
def test_a_step_waits_for_the_device_once(factory, device, precision):
    spec = replace(SPEC, settings=SPEC.settings.changed({"precision": precision}))
    assert waits_per_step(lambda on_step: run_trial(factory, spec, device, on_step), device) == 1


def test_a_trainer_that_was_built_for_the_device_is_replayed_on_the_cpu(device):
    pytest.importorskip("accelerate")
    transformers, seen = pytest.importorskip("transformers"), set()

    def build(trial):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                transformers.TrainingArguments,
                "device",
                property(lambda self: self._setup_devices and device),
            )
            workload = frameworks.trainer(trial)
        workload.model.layers.register_forward_pre_hook(lambda _, args: seen.add(args[0].device))
        return workload

    result = run_trial(build, SPEC, torch.device("cpu"))
    assert result.outcome is Outcome.STABLE, result.detail
    assert seen == {torch.device("cpu")}


def test_lightnings_transfer_hook_decides_what_moves(device):
    pytest.importorskip("lightning")
    seen = set()

    def transfer(self, batch, device, index):
        seen.add(batch["inputs"].device.type)
        return {name: value.to(device) for name, value in batch.items()}

    def build(trial):
        return frameworks.lightning(trial, transfer_batch_to_device=transfer)

    assert (run_trial(build, SPEC, device).outcome, seen) == (Outcome.STABLE, {"cpu"})
