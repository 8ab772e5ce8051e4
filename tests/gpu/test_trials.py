"""Single trials on a device that is not the CPU."""

import dataclasses
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from gpu.meters import allocated, second, waits_per_step
from inline import faults, spec_of
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import stabsearch as ss
from stabsearch.core.settings import PRECISIONS
from stabsearch.core.trial import Outcome
from stabsearch.runners.factory import placement
from stabsearch.runners.factory.loop import run_trial
from stabsearch.runners.factory.stepper import Stepper

CPU = torch.device("cpu")


def with_buffers(trial, **fields):
    model = faults.mlp(nn.BatchNorm1d(8))
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9)
    return faults.workload(model, optimizer=optimizer, max_grad_norm=0.5, **fields)


def stepping(trial):
    work = with_buffers(trial)

    def step(ctx, batch):
        with ctx.autocast():
            loss = faults.cross_entropy(work.model, batch)
        ctx.backward(loss, work.optimizer)
        ctx.update(work.optimizer)
        return {"loss": loss, "constant": 1.0}

    return dataclasses.replace(work, loss=None, step=step)


def accumulating(trial):
    def loss(model, batch):
        return {"loss": faults.cross_entropy(model, batch), "size": batch[0].abs().mean()}

    return with_buffers(trial, loss=loss, micro_batch_size=16)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_gives_the_cpus_curve(device, precision):
    def build(trial):
        model = faults.mlp()
        return faults.workload(model, optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr))

    spec = spec_of(lr=0.2, precision=precision, steps=20)
    there, here = run_trial(build, spec, device), run_trial(build, spec, CPU)
    assert (there.outcome, there.steps) == (Outcome.STABLE, 20), there.detail
    assert there.device != "cpu"
    assert there.losses == pytest.approx(here.losses, rel=1e-4 if precision == "fp32" else 0.03)
    assert there.input_gain == pytest.approx(here.input_gain, rel=0.1)


@pytest.mark.parametrize("factory", [with_buffers, stepping, accumulating])
def test_a_trial_with_buffers_and_clipping_gives_the_cpus_curves(device, factory):
    there, here = (run_trial(factory, spec_of(steps=10), each) for each in (device, CPU))
    assert there.outcome is Outcome.STABLE, there.detail
    assert there.curves == {
        name: pytest.approx(each, rel=1e-3) for name, each in here.curves.items()
    }


@pytest.mark.parametrize("plant", ["batch", "loop"])
def test_a_planted_mixed_device_fault_fails_that_test(device, monkeypatch, plant):
    if plant == "batch":
        monkeypatch.setattr(placement.Placement, "batch", lambda self, batch: batch)
    else:
        read = Stepper._read

        def careless(self, **options):
            torch.zeros(2) + next(self.assembly.workload.model.parameters())[:2]
            return read(self, **options)

        monkeypatch.setattr(Stepper, "_read", careless)
    with pytest.raises(AssertionError, match="same device"):
        test_a_trial_with_buffers_and_clipping_gives_the_cpus_curves(device, with_buffers)


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
@pytest.mark.parametrize("factory", [with_buffers, stepping, accumulating])
def test_a_step_waits_for_the_device_once(device, factory, precision):
    spec = spec_of(steps=20, precision=precision)
    assert waits_per_step(lambda on_step: run_trial(factory, spec, device, on_step), device) == 1


def test_the_next_batch_is_loaded_before_the_step_waits_and_fails_in_its_own_step(device):
    events = []

    def batches():
        for number in range(1, 5):
            events.append(f"load {number}")
            yield list(faults.points(32))
        raise OSError("the disk is gone")

    def build(trial):
        work = dataclasses.replace(with_buffers(trial), data=None, batches=batches)
        work.optimizer.register_step_pre_hook(lambda *_: events.append("update"))
        return work

    result = run_trial(build, spec_of(), device)
    assert events[:5] == ["load 1", "load 2", "update", "load 3", "update"]
    assert (result.crashed, result.steps, result.phase, len(result.losses)) == (True, 5, "input", 4)


@pytest.mark.parametrize("name", ["timed_fault", "large_activations"])
def test_a_nan_is_found_at_the_cpus_step_and_place(device, name):
    spec = spec_of(precision="fp16-mixed" if name == "large_activations" else "fp32")
    there, here = (run_trial(getattr(faults, name), spec, each) for each in (device, CPU))
    assert there.outcome is Outcome.NONFINITE
    assert (there.steps, there.phase, there.where) == (here.steps, here.phase, here.where)


def test_weights_that_an_update_spoils_are_blamed_on_that_step(device):
    def build(trial):
        model = faults.mlp()
        return faults.workload(model, optimizer=torch.optim.Adam(model.parameters(), 1e-3))

    result = run_trial(build, spec_of(precision="fp16-true"), device)
    assert (result.outcome, result.steps, result.phase) == (Outcome.NONFINITE, 1, "update")


class Boxed:
    def __init__(self, inputs):
        self.inputs = inputs

    def to(self, device):
        self.inputs = self.inputs.to(device)
        return self


SEQUENCES = [torch.ones(length, 8) / length for length in (4, 3, 2, 2)]
PADDED = nn.utils.rnn.pad_sequence(SEQUENCES)
FORMS = {
    "packed": (pack_sequence(SEQUENCES), lambda batch: batch.data),
    "lengths": (
        {"inputs": PADDED, "lengths": torch.tensor([4, 3, 2, 2])},
        lambda batch: pack_padded_sequence(batch["inputs"], batch["lengths"]).data,
    ),
    "an object with .to": (Boxed(PADDED), lambda batch: batch.inputs),
}


@pytest.mark.parametrize(("batch", "inputs"), FORMS.values(), ids=FORMS)
def test_a_batch_of_any_form_reaches_the_device(device, batch, inputs):
    def build(trial):
        loss = lambda model, batch: model(inputs(batch)).square().mean()  # noqa: E731
        return ss.Workload(model=faults.mlp(), batches=[batch], loss=loss)

    there, here = (run_trial(build, spec_of(steps=3), each) for each in (device, CPU))
    assert there.outcome is Outcome.STABLE, there.detail
    assert there.losses == pytest.approx(here.losses, rel=1e-3)


def test_a_nan_in_bce_is_a_nan_loss_and_the_worker_is_kept(device):
    def build(trial):
        steps = iter(range(1, 99))

        def loss(model, batch):
            chance = model(batch[0])[:, 0].sigmoid() * (math.nan if next(steps) == 4 else 1)
            return F.binary_cross_entropy(chance, (batch[1] > 1).float())

        return faults.workload(faults.mlp(), loss=loss)

    there, here = (run_trial(build, spec_of(), each) for each in (device, CPU))
    assert (there.outcome, there.steps, there.worker_lost) == (Outcome.NONFINITE, 4, False)
    assert (here.outcome, here.steps) == (Outcome.NONFINITE, 4)
    assert there.losses == pytest.approx(here.losses, rel=1e-4)


def asserting(trial, *, fault=None):
    steps = iter(range(1, 99))

    def loss(model, batch):
        logits, is_due = model(batch[0]), next(steps) == 4
        if is_due and fault == "oom":
            torch.empty(2**42, device=trial.device)
        torch.multinomial(logits.softmax(1) * (math.nan if is_due and fault == "nan" else 1), 1)
        if is_due and fault == "no sigmoid":
            F.binary_cross_entropy(logits, torch.ones_like(logits))
        return F.cross_entropy(logits, batch[1] + 10**6 * (is_due and fault == "label"))

    return faults.workload(faults.mlp(), loss=loss)


@pytest.mark.parametrize(
    ("fault", "outcome"), [("nan", "nonfinite"), ("label", "error"), ("no sigmoid", "error")]
)
def test_a_kernels_assertion_is_a_nan_only_if_a_nan_set_it_off(device, fault, outcome):
    if device.type == "cuda":
        pytest.skip("it spoils the process, so test_cuda.py runs it in a worker")
    try:
        result = run_trial(asserting, spec_of(params=(("fault", fault),)), device)
    finally:
        second().asserted = False
    assert (result.outcome, result.steps) == (outcome, 4)
    assert result.failed and result.worker_lost


DRAWS = {
    "bce": lambda values: F.binary_cross_entropy(values, torch.ones_like(values)),
    "multinomial": lambda values: torch.multinomial(values, 1),
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
}


@pytest.mark.parametrize("value", [-0.5, math.nan])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_probability_out_of_range_is_an_error_and_no_nan(device, draw, value):
    if device.type == "cuda":
        pytest.skip("it spoils the process, so test_cuda.py runs such a fault in a worker")

    def build(trial):
        steps = iter(range(1, 99))

        def loss(model, batch):
            drawn = draw(torch.full((4, 2), value if next(steps) == 4 else 0.5).to(trial.device))
            return faults.cross_entropy(model, batch) + 0 * drawn.sum()

        return faults.workload(faults.mlp(), loss=loss)

    expected = Outcome.NONFINITE if math.isnan(value) else Outcome.ERROR
    for each in (CPU, device):
        try:
            result = run_trial(build, spec_of(steps=5), each)
        finally:
            second().asserted = False
        assert (result.outcome, result.steps) == (expected, 4), (each, result.detail)


@pytest.mark.parametrize("ending", [None, "nan", "error"])
def test_a_finished_trial_lets_go_of_all_its_memory(device, ending):
    weights = []

    def build(trial):
        work, steps = stepping(trial), iter(range(1, 99))
        step, work.model.owner = work.step, [work]  # a cycle, as a trainer and its model make
        weights.append(weakref.ref(work.model[1].weight))

        def failing(ctx, batch):
            is_due = next(steps) == 3
            if is_due and ending == "error":
                raise KeyError("mine")
            return step(ctx, [batch[0] * (math.nan if is_due and ending else 1), batch[1]])

        return dataclasses.replace(work, step=failing)

    run_trial(build, spec_of(steps=5), device)  # libraries make their workspaces
    gc.collect()
    gc.disable()
    try:
        before = allocated(device)
        result = run_trial(build, spec_of(steps=5), device)
        assert (allocated(device), [each() for each in weights]) == (before, [None] * len(weights))
    finally:
        gc.enable()
    assert result.failed == bool(ending)


class Adapted(nn.Module):
    """fp32 adapters over a frozen base. As PEFT does, it may cast between the two."""

    def __init__(self, base, casts):
        super().__init__()
        self.base, self.adapter, self.casts, self.seen = base, nn.Linear(8, 4), casts, set()

    def forward(self, inputs):
        self.seen.add(
            (self.base.weight.dtype, self.base.weight.data_ptr(), self.adapter.weight.dtype)
        )
        if not self.casts:
            return self.base(inputs) + self.adapter(inputs)
        return self.base(inputs.to(self.base.bias.dtype)).float() + self.adapter(inputs)


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-99, 99, (4, 8), dtype=torch.int8), False)
        self.bias = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16), False)
        self.register_buffer("scale", torch.full((4, 1), 0.002, dtype=torch.bfloat16))

    def forward(self, inputs):
        return F.linear(inputs, self.weight * self.scale, self.bias)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(8, 4).bfloat16(), Quantized], ids=["bf16", "int8"]
)
def test_a_frozen_base_under_fp32_adapters_is_swept_as_it_is(device, make, precision):
    base, models = make().requires_grad_(False).to(device), []
    given = base.weight.dtype, base.weight.data_ptr(), torch.float32

    def build(trial):
        models.append(Adapted(base, casts=True))
        return faults.workload(models[-1])

    result = run_trial(build, spec_of(lr=0.1, precision=precision, steps=20), device)
    assert result.outcome is Outcome.STABLE, result.detail
    assert result.losses[-1] < 0.6 * result.losses[0]
    assert [model.seen for model in models] == [{given}]
    assert base.bias.dtype is torch.bfloat16


def test_a_model_that_cannot_run_with_both_types_is_widened_and_put_back(device):
    base, models = nn.Linear(8, 4).bfloat16().requires_grad_(False).to(device), []
    before = base.weight.cpu()

    def build(trial):
        models.append(Adapted(base, casts=False))
        return faults.workload(models[-1])

    results = [run_trial(build, spec_of(lr=0.1, steps=20), device) for _ in range(2)]
    assert [each.outcome for each in results] == [Outcome.STABLE] * 2
    types = [next(iter(model.seen))[0] for model in models]
    assert types == [torch.bfloat16, torch.float32, torch.float32]  # it is tried only once
    assert (base.weight.device, base.weight.cpu().equal(before)) == (device, True)
