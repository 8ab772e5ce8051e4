"""What GPUs bring about, but a CPU can show: these run on a GPU where there is one."""

import math
from dataclasses import replace

import inline
import pytest
import torch
import torch.nn.functional as F
from inline import faults, spec_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from stabsearch.core.trial import Kind, Outcome
from stabsearch.runners.factory.loop import run_trial


def flags():
    backends = torch.backends
    return (
        torch.get_float32_matmul_precision(),
        backends.cuda.matmul.allow_tf32,
        backends.cudnn.allow_tf32,
    )


@pytest.mark.parametrize("style", ["old", "new"])
@pytest.mark.parametrize(
    ("precision", "expected"), [("fp32", ("highest", False, False)), ("tf32", ("high", True, True))]
)
def test_tf32_follows_the_trial_whatever_the_factory_set_and_is_put_back(
    real_device, style, precision, expected
):
    if style == "new" and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the old flags")
    before, seen = flags(), set()

    def build(trial):
        if style == "new":  # as `TrainingArguments(tf32=True)` does
            torch.backends.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        loss = lambda model, batch: seen.add(flags()) or faults.cross_entropy(model, batch)  # noqa: E731
        return faults.workload(faults.mlp(), loss=loss)

    result = run_trial(build, spec_of(precision=precision, steps=2), real_device)
    assert (result.outcome, seen, flags()) == (Outcome.STABLE, {expected}, before)


@pytest.mark.parametrize(
    ("complaint", "value", "is_nan"),
    [
        (lambda x: torch.distributions.Categorical(logits=x, validate_args=True), math.nan, True),
        (lambda x: int(x.sum().item()), math.nan, True),
        (lambda x: int("inf"), 1.0, False),
        (lambda x: ["mean", "sum"].index("nan"), 1.0, False),
    ],
)
def test_a_value_error_is_a_nan_only_where_there_was_one(real_device, complaint, value, is_nan):
    def build(trial):
        steps = iter(range(1, 99))

        def loss(model, batch):
            if next(steps) == 3:
                complaint(model(batch[0]) * value)
            return faults.cross_entropy(model, batch)

        return faults.workload(faults.mlp(), loss=loss)

    result = run_trial(build, spec_of(), real_device)
    assert (result.steps, result.outcome is Outcome.NONFINITE, result.crashed) == (
        3,
        is_nan,
        not is_nan,
    )


@pytest.mark.parametrize("dies_at", [None, 9, 22])
def test_compiling_changes_no_verdict(real_device, dies_at):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    def factory(compiled):
        def build(trial):
            model, steps = faults.mlp(), iter(range(1, 999))
            optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)

            def kill(*_):
                if next(steps) == dies_at:
                    model[0].bias.data.fill_(-1e3)

            optimizer.register_step_post_hook(kill)
            run = torch.compile(model, backend=backend, fullgraph=True) if compiled else model
            return faults.workload(run, optimizer=optimizer)

        return build

    torch.compiler.reset()
    spec = replace(spec_of(lr=0.2, steps=40), kind=Kind.CONFIRM)
    eager = run_trial(factory(False), spec, real_device)
    for _ in range(2):  # the second finds its graph already made
        compiled = run_trial(factory(True), spec, real_device)
        assert (
            compiled.outcome is eager.outcome is (Outcome.COLLAPSED if dies_at else Outcome.STABLE)
        )
        if not dies_at:
            assert compiled.input_gain == pytest.approx(eager.input_gain, rel=1e-3)
            assert compiled.trends["activation"][0] == pytest.approx(eager.trends["activation"][0])
    assert len(graphs) == 1
    assert len(calls) > 2 * 25


@pytest.mark.parametrize("custom", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize("last", [2, 3], ids=["before the head", "with the head"])
def test_a_compiled_block_may_be_checkpointed(real_device, last, custom):
    def factory(wrapped):
        def build(trial):
            model = faults.mlp()
            block = nn.Sequential(nn.Tanh(), *model[:last], nn.SiLU())
            compiled = torch.compile(block, backend="aot_eager")
            optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)

            def loss(model, batch):
                if wrapped:
                    hidden = checkpoint(compiled, batch[0], use_reentrant=False)
                else:
                    hidden = block(batch[0])
                return F.cross_entropy(model[last:](hidden), batch[1])

            def step(ctx, batch):
                ctx.backward(loss(model, batch), optimizer)
                ctx.update(optimizer)

            fields = {"loss": None, "step": step} if custom else {"loss": loss}
            return faults.workload(model, optimizer=optimizer, **fields)

        return build

    torch.compiler.reset()
    spec = replace(spec_of(lr=0.2, steps=24), kind=Kind.CONFIRM)
    plain, wrapped = (run_trial(factory(each), spec, real_device) for each in (False, True))
    assert wrapped.outcome is Outcome.STABLE, wrapped.detail
    assert wrapped.losses == pytest.approx(plain.losses, rel=1e-3)
    assert wrapped.input_gain == pytest.approx(plain.input_gain, rel=1e-2)


def test_a_custom_steps_losses_may_share_a_graph(real_device):
    built = []

    def build(trial):
        built.append(model := faults.mlp())
        optimizers = [torch.optim.SGD(model[i].parameters(), trial.lr) for i in (0, 2)]

        def step(ctx, batch):
            logits = model(batch[0])
            for optimizer in optimizers:
                ctx.backward(F.cross_entropy(logits, batch[1]), optimizer)
            for optimizer in optimizers:
                ctx.update(optimizer)

        return faults.workload(model, loss=None, step=step, optimizer=optimizers)

    results = [run_trial(build, spec_of(lr=0.3), real_device) for _ in range(2)]
    assert [each.outcome for each in results] == [Outcome.STABLE] * 2
    assert len(built) == 3  # it is tried without keeping the graph only once


def test_a_replay_that_drifts_by_a_step_or_two_is_not_nondeterministic(real_device, tmp_path):
    counts = {}

    def build(trial):
        """A pole is reached at about step 20, as it is under kernels that round at random."""
        steps, runs = iter(range(1, 999)), counts.setdefault((trial.seed, trial.lr), [])
        due = 20 + (0, -2, 1, 2)[len(runs) % 4] if trial.lr >= 0.02 else None
        runs.append(noise := 1 + 1e-5 * len(runs))

        def loss(model, batch):
            value = faults.cross_entropy(model, batch) * noise
            return value + torch.log(value * 0 + (next(steps) != due))

        return faults.workload(faults.mlp(), loss=loss)

    baseline = {"lr": 0.02, "warmup_steps": 0, "precision": "fp32", "batch_size": 32}
    config = {
        "baseline": baseline,
        "device": real_device.type,
        "budget": {"trials": 1},
        "scan": False,
    }
    found = inline.check(build, tmp_path, **config).diagnoses[0]
    assert (found.cause, found.evidence.get("operation")) == ("unsafe_operation", "log"), found
    assert found.reproduced == found.replays == 4


def test_a_frozen_half_embedding_under_a_recurrent_layer_is_widened(real_device):
    def build(trial):
        table = nn.Embedding.from_pretrained(torch.randn(4, 8).half())
        loss = lambda model, batch: model(batch[1].unsqueeze(0))[0].square().mean()  # noqa: E731
        return faults.workload(nn.Sequential(table, nn.GRU(8, 4)), loss=loss)

    assert run_trial(build, spec_of(steps=3), real_device).outcome is Outcome.STABLE


def test_packed_weights_in_a_buffer_are_not_copied(real_device):
    packed, seen = torch.zeros(512, 512, dtype=torch.int32, device=real_device), set()

    def build(trial):
        model = faults.mlp()
        model.register_buffer("qweight", packed)
        model.register_forward_hook(lambda *_: seen.add(model.qweight.data_ptr()))
        return faults.workload(model)

    run_trial(build, spec_of(steps=2), real_device)
    assert seen == {packed.data_ptr()}
