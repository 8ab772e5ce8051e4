"""What only a real GPU can show."""

import warnings
from contextlib import closing

import cloudpickle
import pytest
import torch
from executors.support import run, spec
from torch import nn

import stabsearch as ss
from stabsearch.config.schema import Config
from stabsearch.core.settings import PRECISIONS
from stabsearch.core.trial import Outcome
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.choose import open_executor
from stabsearch.training.loop import run_trial
from stabsearch.training.precision import Precision

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def classifier(watch=lambda model, logits: None):
    def build(trial, *, fault=None):
        def loss(model, batch):
            inputs, labels = batch
            if fault == "oom":
                hoard = []
                while True:
                    hoard.append(torch.empty(2**28, device=trial.device))
            logits = model(inputs * (1e6 if fault == "overflow" else 1))
            watch(model, logits)
            return nn.functional.cross_entropy(logits, labels + 100 * (fault == "bad label"))

        inputs = torch.randn(256, 16)
        model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 4))
        return ss.Workload(
            model=model,
            data=list(zip(inputs, inputs[:, :4].argmax(dim=1), strict=True)),
            loss=loss,
            optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
        )

    return build


@pytest.mark.parametrize(
    ("precision", "weights", "products", "tf32"),
    [
        ("fp32", torch.float32, torch.float32, False),
        ("tf32", torch.float32, torch.float32, True),
        ("bf16-mixed", torch.float32, torch.bfloat16, False),
        ("fp16-mixed", torch.float32, torch.float16, False),
        ("bf16-true", torch.bfloat16, torch.bfloat16, False),
        ("fp16-true", torch.float16, torch.float16, False),
    ],
)
def test_each_precision_trains_in_its_own_types(precision, weights, products, tf32):
    seen = set()

    def watch(model, logits):
        seen.add((model[0].weight.dtype, logits.dtype, torch.backends.cuda.matmul.allow_tf32))

    result = run_trial(classifier(watch), spec(precision=precision, steps=100, batch_size=32), CUDA)
    assert (result.outcome, result.device) == (Outcome.STABLE, torch.cuda.get_device_name())
    assert seen == {(weights, products, tf32)}
    assert sum(result.losses[-10:]) < 0.7 * sum(result.losses[:10])
    assert result.peak_memory_mb > 0


@pytest.mark.parametrize("fault", [None, "overflow"])
@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name != "tf32"])
def test_the_cpus_rehearsal_ends_as_cuda_does(precision, fault):
    trial = spec(precision=precision, fault=fault, batch_size=32)
    rehearsed, real = (run_trial(classifier(), trial, device) for device in (CPU, CUDA))
    overflows = fault and precision.startswith("fp16")
    assert rehearsed.outcome is real.outcome is (Outcome.NONFINITE if overflows else Outcome.STABLE)
    assert rehearsed.steps == real.steps
    assert rehearsed.losses == pytest.approx(real.losses, rel=0.05)


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_the_rehearsal_gives_operations_cudas_types(precision):
    operations = {
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "layer_norm": lambda x: nn.functional.layer_norm(x, [8]),
        "group_norm": lambda x: nn.functional.group_norm(x, 2),
        "softplus": nn.functional.softplus,
        "pow": lambda x: x.pow(2),
        "cumsum": lambda x: x.cumsum(0),
        "matmul": lambda x: x.float() @ x.float(),
        "einsum": lambda x: torch.einsum("ij,kj->ik", x.float(), x.float()),
    } | {name: getattr(torch, name) for name in ("exp", "log", "rsqrt", "sum", "mean", "tanh")}

    def types_on(device):
        rules = Precision(precision, device)
        inputs = torch.rand(8, 8).to(device, rules.half)
        with rules.applied(), rules.autocast():
            return {name: operation(inputs).dtype for name, operation in operations.items()}

    assert types_on(CPU) == types_on(CUDA)


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
def test_a_step_waits_for_the_gpu_at_most_once(precision):
    counts = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")

            def on_step(step):
                counts.append(sum("synchroniz" in str(each.message) for each in caught))

            run_trial(classifier(), spec(precision=precision, steps=40), CUDA, on_step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < counts[39] - counts[19] <= 20


@pytest.mark.parametrize("kind", ["local", "ray"])
def test_running_out_of_memory_or_a_cuda_error_spoils_no_later_trial(kind, tmp_path):
    factory, log = cloudpickle.dumps(classifier()), tmp_path / "workers.log"
    setup = WorkerSetup(factory=factory, device="cuda", base_dir=tmp_path, log_path=log)
    with closing(open_executor(Config(executor=kind, workers=1), setup)) as executor:
        faults = [None, "oom", None, "bad label", None]
        first, oom, second, error, third = [run(executor, spec(fault=each))[0] for each in faults]
    assert (first.outcome, oom.outcome, error.outcome) == ("stable", "oom", "error")
    assert second.losses == pytest.approx(first.losses, rel=1e-4)
    assert third.losses == pytest.approx(first.losses, rel=1e-4)
    assert second.peak_memory_mb < 2 * first.peak_memory_mb
