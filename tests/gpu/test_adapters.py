"""Both adapters on a GPU. Neither framework runs on the stand-in device."""

from dataclasses import replace

import pytest
from gpu import frameworks
from inline import spec_of

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.worker.replay import replay
from stabsearch.runners.factory.loop import run_trial

SPEC = replace(spec_of(lr=0.3, steps=20, batch_size=8), validation=(3, 8))


@pytest.fixture
def device(cuda):
    return cuda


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


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_it_trains_in_mixed_precision(factory, device, precision):
    spec = replace(SPEC, settings=SPEC.settings.changed({"precision": precision}))
    half, full = (run_trial(factory, each, device) for each in (spec, SPEC))
    assert half.losses != full.losses
    assert half.losses[0] == pytest.approx(full.losses[0], rel=0.02)
    assert half.losses[-1] < half.losses[0]


def test_lightnings_transfer_hook_decides_what_moves(device):
    pytest.importorskip("lightning")
    seen = set()

    def transfer(self, batch, device, index):
        seen.add(batch["inputs"].device.type)
        return {name: value.to(device) for name, value in batch.items()}

    def build(trial):
        return frameworks.lightning(trial, transfer_batch_to_device=transfer)

    assert (run_trial(build, SPEC, device).outcome, seen) == (Outcome.STABLE, {"cpu"})
