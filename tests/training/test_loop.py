import copy
import dataclasses
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from inline import faults, spec_of, trial_of
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

import stabsearch as ss
from stabsearch.core.settings import PRECISIONS
from stabsearch.core.trial import Outcome
from stabsearch.runners.factory.dry_run import run_dry


def sgd(trial, **fields):
    model = faults.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9)
    return faults.workload(model, optimizer=optimizer, **fields)


def rates_applied(scheduler=None, start_step=0, **settings):
    seen = []

    def build(trial):
        model = faults.mlp()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
        optimizer = torch.optim.SGD(groups, lr=trial.lr)
        optimizer.register_step_pre_hook(
            lambda *_: seen.append([group["lr"] for group in optimizer.param_groups])
        )
        schedule = scheduler and scheduler(optimizer)
        return faults.workload(
            model, optimizer=optimizer, scheduler=schedule, start_step=start_step
        )

    trial_of(build, lr=0.1, steps=5, **settings)
    return [list(column) for column in zip(*seen, strict=True)]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_learns_and_repeats_exactly(precision):
    first, again, other = (trial_of(sgd, lr=0.05, precision=precision, seed=s) for s in (1, 1, 2))
    assert first.outcome is Outcome.STABLE
    assert sum(first.losses[-5:]) / 5 < first.losses[0] / 2
    assert first.curves == again.curves != other.curves


def test_fp16_mixed_matches_a_loop_with_torchs_own_scaler_and_clipping():
    inputs, labels = faults.points()
    batches = list(zip(inputs.split(32), labels.split(32), strict=True))

    def build(trial):
        work = sgd(
            trial, max_grad_norm=2.0, loss=lambda m, b: 20 * F.cross_entropy(m(b[0]).float(), b[1])
        )
        return dataclasses.replace(work, data=None, batches=batches)

    ours = trial_of(build, lr=0.05, precision="fp16-mixed", steps=16)
    torch.manual_seed(0)
    work, scaler, losses = build(type("Trial", (), {"lr": 0.05})), torch.amp.GradScaler("cpu"), []
    for batch in batches:
        with torch.autocast("cpu", torch.float16):
            loss = work.loss(work.model, batch)
        work.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(work.optimizer)
        nn.utils.clip_grad_norm_(work.model.parameters(), 2.0)
        scaler.step(work.optimizer)
        scaler.update()
        losses.append(loss.item())
    assert ours.outcome is Outcome.STABLE
    assert ours.skipped_updates > 0
    assert 2.0 ** (16 - ours.skipped_updates) == scaler.get_scale()
    assert ours.losses == pytest.approx(losses, rel=2e-3)


def test_warmup_scales_each_groups_own_peak():
    own, other = rates_applied(warmup_steps=4)
    assert own == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])
    assert other == pytest.approx([0.125, 0.25, 0.375, 0.5, 0.5])
    assert rates_applied(warmup_steps=2, warmup_start=0.5)[0][:3] == pytest.approx(
        [0.075, 0.1, 0.1]
    )


def test_a_resumed_job_picks_its_schedule_up():
    assert rates_applied(warmup_steps=4, start_step=2)[0][:3] == pytest.approx([0.075, 0.1, 0.1])
    halving = rates_applied(
        lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5), 1, warmup_steps=4
    )
    assert halving[0][:3] == pytest.approx([0.05, 0.025, 0.0125])


@pytest.mark.parametrize("source", ["data", "whole batches", "micro-batches"])
def test_accumulation_gives_the_same_run_as_one_batch(source):
    def build(trial, micro):
        work = sgd(trial, micro_batch_size=micro)
        if source == "data":
            return work
        size = micro if micro and source == "micro-batches" else trial.batch_size
        return dataclasses.replace(work, data=None, batches=DataLoader(work.data, size))

    micro = 8 if source == "micro-batches" else 10
    whole, split = (trial_of(lambda t, m=m: build(t, m), lr=0.05) for m in (None, micro))
    assert split.losses == pytest.approx(whole.losses, rel=1e-4)


def test_a_split_batch_keeps_its_class_and_has_its_arrays_split_too():
    class Encoding(UserDict):
        """As a tokenizer gives."""

        inputs = property(lambda self: self["inputs"])

    def loss(model, batch):
        return F.cross_entropy(model(batch.inputs), torch.as_tensor(batch["labels"]))

    def build(trial, micro):
        inputs, labels = faults.points(32)
        batches = [Encoding(inputs=inputs, labels=labels.numpy())]
        work = sgd(trial, loss=loss, micro_batch_size=micro)
        return dataclasses.replace(work, data=None, batches=batches)

    whole, split = (trial_of(lambda t, m=m: build(t, m), steps=5) for m in (None, 8))
    assert (split.outcome, split.detail) == (Outcome.STABLE, "")
    assert split.losses == pytest.approx(whole.losses, rel=1e-4)


def test_packed_sequences_are_split_by_sequence():
    def loss(model, batch):
        padded, lengths = pad_packed_sequence(batch[0])
        return F.cross_entropy(model(padded.sum(0) / lengths[:, None]), batch[1])

    def build(trial, micro):
        inputs, labels = faults.points(32)
        sequences = [row.expand(4 - index // 8, -1) for index, row in enumerate(inputs)]
        batches = [(pack_sequence(sequences), labels)]
        work = sgd(trial, loss=loss, micro_batch_size=micro)
        return dataclasses.replace(work, data=None, batches=batches)

    whole, split = (trial_of(lambda t, m=m: build(t, m), steps=5) for m in (None, 10))
    assert (split.outcome, split.detail) == (Outcome.STABLE, "")
    assert split.losses == pytest.approx(whole.losses, rel=1e-4)


def test_the_gradient_norm_of_large_and_small_tensors_is_torchs_own():
    model = nn.Sequential(nn.Linear(8, 9000), nn.Linear(9000, 4))
    result = trial_of(lambda trial: faults.workload(model), steps=1)
    norm = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
    assert result.curves["grad_norm"] == pytest.approx([float(norm)], rel=1e-4)


def test_a_nan_ends_the_trial_at_its_step():
    result = trial_of(faults.timed_fault)
    assert (result.outcome, result.steps, result.phase) == (Outcome.NONFINITE, 12, "loss")
    assert len(result.losses) == 11


def test_watched_scalars_are_kept_and_not_optimised():
    def loss(model, batch):
        return {"loss": faults.cross_entropy(model, batch), "z": model(batch[0]).square().mean()}

    watched, plain = trial_of(lambda trial: sgd(trial, loss=loss)), trial_of(sgd)
    assert len(watched.curves["z"]) == 30
    assert watched.losses == plain.losses


def test_one_loss_may_train_two_optimizers_in_a_custom_step():
    def build(trial):
        model = faults.mlp()
        optimizers = [
            torch.optim.SGD(model[i].parameters(), trial.lr, momentum=0.9) for i in (0, 2)
        ]

        def step(ctx, batch):
            with ctx.autocast():
                ctx.backward(faults.cross_entropy(model, batch), optimizers[0])
            for optimizer in optimizers:
                ctx.update(optimizer)

        return faults.workload(model, loss=None, step=step, optimizer=optimizers)

    assert trial_of(build).losses == pytest.approx(trial_of(sgd).losses)


def test_iterable_data_is_shuffled_and_started_again():
    samples = list(TensorDataset(*faults.points(48)))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    def build(trial):
        torch.manual_seed(0)
        return ss.Workload(model=faults.mlp(), data=Stream(), loss=faults.cross_entropy)

    one, other = trial_of(build, seed=1), trial_of(build, seed=2)
    assert one.steps == 30
    assert one.losses[0] != other.losses[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": None, "batches": "generator"}, "ended after 3 batches and cannot be started"),
        ({"loss": lambda model, batch: model(batch[0])}, "shape (32, 4): reduce it with .mean()"),
        ({"loss": lambda model, batch: torch.tensor(1.0)}, "The loss has no gradient"),
        ({"batches": []}, "exactly one of `data`"),
        ({"optimizer": torch.optim.Adam}, "must be a built optimizer"),
    ],
)
def test_a_misused_workload_is_an_error_that_names_the_fix(fields, message):
    if fields.get("batches") == "generator":
        fields = fields | {"batches": (faults.points(32) for _ in range(3))}
    result = trial_of(lambda trial: dataclasses.replace(sgd(trial), **fields))
    assert result.outcome is Outcome.ERROR
    assert message in result.detail


def test_running_out_of_memory_is_its_own_outcome():
    result = trial_of(lambda trial: sgd(trial, loss=lambda model, batch: torch.empty(2**50)))
    assert result.outcome is Outcome.OOM


def test_a_cached_loader_runs_once_and_leaves_the_seed_alone():
    calls = []

    @ss.cached
    def load(shape):
        calls.append(shape)
        return torch.randn(shape)

    def build(trial):
        load([3, 3])
        return sgd(trial)

    assert trial_of(build).losses == trial_of(build).losses == trial_of(sgd).losses
    assert calls == [[3, 3]]


def test_a_shared_frozen_base_and_a_checkpoint_survive_trials_unchanged():
    base = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False)
    moments = {"momentum_buffer": torch.ones(4)}
    before = copy.deepcopy(base.state_dict())

    def build(trial):
        model = nn.Sequential(base, nn.Linear(8, 4))
        optimizer = torch.optim.SGD(model[1].parameters(), lr=trial.lr, momentum=0.9)
        optimizer.state[model[1].bias] = moments
        return faults.workload(model, optimizer=optimizer)

    for precision in ("bf16-true", "fp32"):
        assert trial_of(build, precision=precision).outcome is Outcome.STABLE
    assert all(torch.equal(value, before[name]) for name, value in base.state_dict().items())
    assert torch.equal(moments["momentum_buffer"], torch.ones(4))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_model_may_hold_a_quantized_buffer():
    def build(trial):
        model = faults.mlp()
        table = torch.quantize_per_tensor(torch.zeros(2), 1.0, 0, torch.qint8)
        model.register_buffer("table", table)
        return faults.workload(model)

    assert trial_of(build).outcome is Outcome.STABLE


def test_a_pretrained_part_is_put_in_training_mode_but_a_frozen_one_is_not():
    tuned = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval()
    frozen = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval().requires_grad_(False)
    trial_of(lambda trial: faults.workload(faults.mlp(frozen, tuned)))
    assert (tuned[1].training, frozen[1].training) == (True, False)


def test_lazy_layers_train():
    result = trial_of(lambda trial: faults.workload(nn.Sequential(nn.LazyLinear(4))), lr=0.05)
    assert result.outcome is Outcome.STABLE
    assert result.losses[-1] < result.losses[0]


def test_a_steps_gradient_norm_covers_all_of_its_optimizers():
    def build(trial):
        model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        optimizers = [torch.optim.SGD([weight], lr=trial.lr) for weight in model]

        def step(ctx, batch):
            for weight, optimizer, slope in zip(model, optimizers, (3, 4), strict=True):
                ctx.backward(slope * weight.sum(), optimizer)
                ctx.update(optimizer)

        return faults.workload(model, loss=None, step=step, optimizer=optimizers)

    assert trial_of(build, steps=2).curves["grad_norm"] == [5, 5]


def test_a_noisy_run_is_measured_before_and_after_with_no_pass_before_its_first_step():
    calls = []

    def build(trial):
        def loss(model, batch):
            calls.append(torch.is_grad_enabled())
            return faults.cross_entropy(model, batch) + 10 * torch.randn(())

        return faults.workload(faults.mlp(), loss=loss)

    result = trial_of(build, lr=0.03)
    assert calls == [True] * 30 + [False] * 17
    changes = [b - a for a, b in zip(result.losses_before, result.losses_after, strict=True)]
    assert len(changes) == 8 and -1.5 < min(changes) < max(changes) < -0.5


@pytest.mark.parametrize("shared", ["module", "values", "array", "lazy", None])
def test_the_preflight_finds_trained_weights_that_outlive_a_trial(shared):
    kept = nn.LazyLinear(4) if shared == "lazy" else nn.Linear(8, 4)

    def build(trial):
        model = kept if shared in ("module", "lazy") else copy.deepcopy(kept)
        if shared == "values":
            model.weight = nn.Parameter(kept.weight.data)
        if shared == "array":
            model.weight = nn.Parameter(torch.from_numpy(kept.weight.detach().numpy()))
        return faults.workload(model)

    found = run_dry(build, spec_of(steps=3), torch.device("cpu"), id).dry_run.shared_weights
    assert found[:1] == (["weight"] if shared else [])
