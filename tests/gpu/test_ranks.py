"""Trials over two processes: with NCCL where there are two GPUs, and else with gloo on the CPU."""

import ipaddress
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import inline
import psutil
import pytest
import torch
from executors.support import notes, run, spec
from gpu import ranked
from gpu.ranked import BAD_INDEX, FAULT_STEP

import stabsearch as ss
from stabsearch.core.experiment import Experiment, ScanRequest
from stabsearch.core.trial import Outcome
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.local import LocalExecutor
from stabsearch.instrument.ranks import MAX_LEAKED_GROUPS
from stabsearch.runners.factory.loop import run_trial

FACTORY = f"{ranked.__file__}:build"
BASELINE = {"lr": 0.1, "warmup_steps": 0, "precision": "fp32", "batch_size": 32}
SHORT = {"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}, "budget": {"trials": 2}}


@pytest.fixture(scope="module")
def place(real_device):
    return real_device if torch.cuda.device_count() > 1 else torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK_NOTES", str(folder := tmp_path_factory.mktemp("ranks")))
        yield folder


@pytest.fixture(scope="module")
def executor(place, folder):
    setup = WorkerSetup(
        factory=FACTORY,
        device=place.type,
        base_dir=Path(ranked.__file__).parent,
        log_path=folder / "workers.log",
        ranks=2,
    )
    with closing(LocalExecutor(setup, workers=1)) as executor:
        yield executor
    assert not any(psutil.pid_exists(each["pid"]) for each in calls(folder))


def calls(folder):
    return [each for each in notes(folder, "calls") if each["pid"] != psutil.Process().pid]


def trial(executor, **settings):
    return run(executor, spec(**{"lr": 0.3, "batch_size": 32} | settings))[0]


def on_ranks(command, executor, out, **config):
    """A whole sweep on the workers that are already warm."""
    with (
        mock.patch("stabsearch.driver.open_executor", return_value=executor),
        mock.patch.object(executor, "close"),
    ):
        return command(FACTORY, out=out, ranks=2, **config)


FORMS = [
    "plain",
    "fsdp",
    "own ddp",
    "step",
    "clipping step",
    "transposed step",
    "accumulating",
    "unused",
    "reentrant",
    "loader",
    "shards",
]
FRAMEWORKS = ["trainer", "trainer in order", "lightning", "lightning in order"]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS + FRAMEWORKS)
def test_two_ranks_give_the_curves_of_one_process(executor, place, form):
    if form in FRAMEWORKS:
        pytest.importorskip("lightning" if form.startswith("lightning") else "accelerate")
    each = replace(spec(lr=0.3, batch_size=32, form=form), validation=(3, 32))
    (two,), one = run(executor, each), run_trial(ranked.build, each, place)
    assert (two.outcome, one.outcome) == (Outcome.STABLE,) * 2, two.detail + one.detail
    assert two.losses == pytest.approx(one.losses, rel=1e-4)
    norms, alone = (list(filter(None, each.curves["grad_norm"])) for each in (two, one))
    assert norms == pytest.approx(alone, rel=1e-4)
    assert max(norms) > 0.5  # so the clipping acted
    assert two.held_out_loss == pytest.approx(one.held_out_loss, rel=1e-4)
    assert (two.parameters, two.movement) == (one.parameters, pytest.approx(one.movement, rel=0.02))


def test_the_manuals_sharded_factory_learns(executor):
    result = trial(executor, form="manual", lr=0.03)
    assert result.losses[-1] < result.losses[0] / 2, result.detail


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed", "bf16-true"])
def test_a_sharded_model_trains_in_half_precision(executor, precision):
    half, full = (trial(executor, form="fsdp", precision=each) for each in (precision, "fp32"))
    assert half.outcome is Outcome.STABLE, half.detail
    assert half.losses != full.losses
    assert half.losses[0] == pytest.approx(full.losses[0], rel=0.05)
    assert half.losses[-1] < half.losses[0] / 2


@pytest.mark.parametrize("form", ["plain", "fsdp", "step"])
@pytest.mark.parametrize(
    ("fault", "phase", "rank"), [("nan", "loss", 1), ("gradient", "backward", None)]
)
def test_a_nan_on_one_rank_ends_the_trial_at_that_step(executor, form, fault, phase, rank):
    result = trial(executor, form=form, fault=fault)
    assert (result.outcome, result.steps) == (Outcome.NONFINITE, FAULT_STEP)
    assert (result.phase, result.rank) == (phase, rank)


@pytest.mark.parametrize("form", ["plain", "fsdp", "step"])
def test_an_overflow_on_one_rank_skips_the_update_on_all(executor, form):
    clean, loud = (
        trial(executor, form=form, precision="fp16-mixed", fault=each)
        for each in (None, "overflow")
    )
    assert (loud.outcome, loud.skipped_updates) == (Outcome.STABLE, clean.skipped_updates + 1)
    assert loud.curves["grad_norm"][FAULT_STEP - 1] is None


@pytest.mark.parametrize("form", ["plain", "fsdp"])
@pytest.mark.parametrize(
    ("fault", "outcome", "rank"),
    [
        ("raise", "error", 1),
        ("all", "error", None),
        ("oom", "oom", 1),
        ("constant nan", "nonfinite", 1),
    ],
)
def test_an_error_that_the_ranks_can_agree_on_keeps_them_warm(
    executor, folder, form, fault, outcome, rank
):
    before = trial(executor, form=form)
    workers = {each["pid"] for each in calls(folder)}
    result = trial(executor, form=form, fault=fault)
    assert (result.outcome, result.steps, result.rank) == (outcome, FAULT_STEP, rank)
    assert trial(executor, form=form).losses == before.losses
    assert {each["pid"] for each in calls(folder)} == workers


@pytest.mark.parametrize("form", ["plain", "fsdp"])
@pytest.mark.slow
def test_a_sweep_finds_the_limit_of_one_process(executor, place, tmp_path, form):
    space = {
        "lr": {"low": 0.03, "high": 30},
        "warmup_steps": 0,
        "params": {"form": form, "clip": 0},
    }
    config = SHORT | {
        "space": space,
        "budget": {"trials": 12},
        "confirm": {"runs": 1},
        "device": place.type,
    }
    two = on_ranks(ss.search, executor, tmp_path / "two", **config)
    one = inline.search(FACTORY, tmp_path / "one", **config)
    assert (two.status, two.environment["ranks"]) == ("recommended", "2")
    low, high = one.region.lr_limit_low[0], one.region.lr_limit_high[0]
    assert low < two.region.lr_limit[0] < high < 4 * low
    assert two.data_scan.forwarded == one.data_scan.forwarded == 256


@pytest.mark.parametrize(
    ("form", "fault", "cause", "samples"),
    [
        ("plain", "sample", "bad_sample", [BAD_INDEX]),
        ("fsdp", "sample", "bad_sample", [BAD_INDEX]),
        ("shards", "sample", "bad_sample", [BAD_INDEX // 2]),  # in that rank's own data set
        ("waiting loader", "sample", "bad_sample", []),  # ready batches have no indices
        ("plain", "pole", "unsafe_operation", [BAD_INDEX]),
        ("fsdp", "pole", "unsafe_operation", [BAD_INDEX]),
    ],
)
@pytest.mark.slow
def test_a_diagnosis_names_the_rank_and_the_sample(executor, tmp_path, form, fault, cause, samples):
    baseline = BASELINE | {"params": {"form": form, "fault": fault}}
    result = on_ranks(ss.check, executor, tmp_path, baseline=baseline, **SHORT)
    found = result.diagnoses[0]
    assert result.baseline.verdict == "no_go"
    assert (found.cause, found.rank, found.samples) == (cause, 1, samples)
    assert "on rank 1" in found.finding


@pytest.mark.slow
def test_the_audit_sees_into_a_sharded_model(executor, tmp_path):
    baseline = BASELINE | {"params": {"form": "fsdp", "fault": "left out"}}
    found = on_ranks(ss.check, executor, tmp_path, baseline=baseline, **SHORT).diagnoses[0]
    assert (found.cause, "body.0.weight" in found.where) == ("untrained_weights", True)


def test_a_loader_that_gives_each_rank_the_whole_batch_is_refused(executor, tmp_path):
    with pytest.raises(ss.StabsearchError, match=r"trial\.batch_size // trial\.world_size"):
        on_ranks(ss.search, executor, tmp_path, space={"params": {"form": "whole loader"}})


def test_an_error_before_a_sharded_models_first_pass_is_the_users_own_in_a_scan_too(executor):
    request = ScanRequest(seconds=None, max_batches=9, max_forward=None, batch_sizes=(32,))
    trial_spec = spec(batch_size=32, form="fsdp", fault="typo")
    for each in (trial_spec, replace(trial_spec, steps=0, experiment=Experiment(scan=request))):
        (result,) = run(executor, each)
        assert result.message.startswith("TypeError: list indices") and not result.worker_lost


def test_held_out_data_that_raises_on_one_rank_leaves_the_trial_and_its_workers(executor):
    each = replace(spec(batch_size=32, form="fsdp", fault="validation"), validation=(2, 32))
    (result,) = run(executor, each)
    assert (result.outcome, result.held_out_losses, result.worker_lost) == ("stable", [], False)


def test_the_ranks_use_loopback_alone(executor, folder):
    trial(executor)
    sockets = [
        each
        for call in calls(folder)[-2:]
        for each in psutil.Process(call["pid"]).net_connections()
    ]
    addresses = [
        ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end
    ]
    assert addresses
    assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


@pytest.mark.parametrize(
    ("fault", "outcome", "said"),
    [
        ("kill", "error", "rank 1 was killed by SIGKILL"),
        ("inside", "error", "On rank 1"),
        ("hang", "timeout", "No step"),
    ],
)
@pytest.mark.slow
def test_a_lost_rank_costs_one_trial_and_leaves_no_process(
    executor, folder, monkeypatch, fault, outcome, said
):
    before = trial(executor, form="fsdp")
    workers = [each["pid"] for each in calls(folder)[-2:]]
    with monkeypatch.context() as patch:
        patch.setattr(executor._patience, "chosen", 3 if fault == "hang" else None)
        lost = trial(executor, form="fsdp", fault=fault)
    assert (lost.outcome, said in lost.detail) == (outcome, True), lost.detail
    assert not any(map(psutil.pid_exists, workers))
    assert trial(executor, form="fsdp").losses == before.losses


def test_workers_whose_factory_keeps_making_process_groups_are_replaced(executor):
    results = (trial(executor, form="groups", steps=1) for _ in range(2 * MAX_LEAKED_GROUPS))
    assert next(each for each in results if each.worker_lost).outcome is Outcome.STABLE
