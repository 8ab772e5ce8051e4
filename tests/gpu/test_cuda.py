"""What only a real GPU can show."""

import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from executors.support import run, spec
from gpu import ranked, test_trials
from gpu.operations import ON_REAL_TENSORS, OPERATIONS, result_type
from inline import faults, spec_of

import stabsearch as ss
from stabsearch.core.trial import Outcome
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.local import LocalExecutor
from stabsearch.runners.factory.data import MicroBatch
from stabsearch.runners.factory.loop import run_trial
from stabsearch.runners.factory.precision import Precision, resolve_device
from stabsearch.runners.factory.prefetch import Prefetcher


def opened(factory, folder, **setup):
    setup = WorkerSetup(
        factory=factory,
        device="cuda",
        base_dir=Path(__file__).parent,
        log_path=folder / "workers.log",
        search_path=sys.path,
        **setup,
    )
    return closing(LocalExecutor(setup, workers=1))


@pytest.mark.parametrize("name", ["bf16-mixed", "fp16-mixed"])
def test_the_emulation_gives_operations_cudas_types(cuda, name):
    def types_on(device):
        precision = Precision(name, device)
        with precision.applied(), precision.autocast():
            return {
                key: result_type(each, precision.half, device)
                for key, each in (OPERATIONS | ON_REAL_TENSORS).items()
            }

    assert types_on(torch.device("cpu")) == types_on(cuda)


def test_batches_are_pinned(cuda):
    batch = [torch.ones(4, 2), torch.ones(1).expand(4)]
    (step,) = next(Prefetcher(cuda).over(iter([[MicroBatch(batch, 4)]])))
    assert [each.is_pinned() for each in step.batch] == [True, True]


def test_the_second_gpu_becomes_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    seen = set()

    def build(trial):
        torch.cuda.set_device(0)  # as a Trainer's arguments do
        model = faults.mlp()
        model.register_forward_hook(lambda *_: seen.add(torch.cuda.current_device()))
        return faults.workload(model)

    try:
        assert run_trial(build, spec_of(), resolve_device("cuda:1")).outcome is Outcome.STABLE
    finally:
        torch.cuda.set_device(cuda)
    assert seen == {1}


def test_running_out_of_memory_or_a_kernels_assertion_spoils_no_later_trial(cuda, tmp_path):
    faults = [None, "oom", None, "nan", "label", "no sigmoid", None]
    with opened(f"{test_trials.__file__}:asserting", tmp_path) as executor:
        first, oom, second, nan, label, logits, third = [
            run(executor, spec(fault=each))[0] for each in faults
        ]
    assert (oom.outcome, nan.outcome, label.outcome) == ("oom", "nonfinite", "error")
    assert logits.outcome == "error"
    assert first.outcome is Outcome.STABLE, first.detail
    assert second.losses == pytest.approx(first.losses, rel=1e-4)
    assert third.losses == pytest.approx(first.losses, rel=1e-4)
    assert second.peak_memory_mb == pytest.approx(first.peak_memory_mb, rel=0.1)


def test_a_sharded_model_trains_over_nccl_on_one_gpu(cuda, tmp_path):
    trial = spec(lr=0.3, batch_size=32, form="fsdp")
    with opened(f"{ranked.__file__}:build", tmp_path, ranks=1) as executor:
        (sharded,) = run(executor, trial)
    assert sharded.outcome is Outcome.STABLE, sharded.detail
    assert sharded.losses == pytest.approx(run_trial(ranked.build, trial, cuda).losses, rel=1e-4)


def test_a_sweep_runs_in_workers_on_the_gpu(cuda, tmp_path):
    config = {"trial_steps": 20, "budget": {"trials": 10}, "confirm": {"runs": 2}, "workers": 2}
    result = ss.search(f"{faults.__file__}:steep_regression", out=tmp_path, **config)
    assert (result.status, result.environment["device"]) == (
        "recommended",
        torch.cuda.get_device_name(),
    )
