"""A frozen base that fills the device, in any format: it is held once, and never misread."""

from dataclasses import replace

import inline
import pytest
import torch
import torch.nn.functional as F
from gpu.meters import peak_of
from inline import faults, spec_of
from torch import nn

from stabsearch.core.experiment import Experiment, ScanRequest
from stabsearch.core.trial import Kind
from stabsearch.diagnosis.worker.replay import replay
from stabsearch.runners.factory.dry_run import run_dry
from stabsearch.runners.factory.loop import run_trial

ROWS, COLUMNS = 8192, 256
SCAN = ScanRequest(seconds=None, max_batches=2, max_forward=2, batch_sizes=(32,))
RUNS = {
    "noisy trial": (run_trial, {"steps": 30}),
    "preflight": (run_dry, {"kind": Kind.PREFLIGHT}),
    "audit": (replay, {"kind": Kind.PREFLIGHT, "experiment": Experiment(audit_for=3)}),
    "replay": (replay, {"steps": 30, "experiment": Experiment(peaks=True, trace_step=2)}),
    "scan": (replay, {"steps": 0, "experiment": Experiment(scan=SCAN)}),
}


class Tables(nn.Module):
    def __init__(self, device, in_buffers):
        super().__init__()
        for number in range(16):
            table = torch.ones(ROWS // 16, COLUMNS, device=device)
            if in_buffers:
                self.register_buffer(f"table{number}", table)
            else:
                self.register_parameter(f"table{number}", nn.Parameter(table, False))

    def forward(self, inputs):
        return inputs * self.table0[0, :8]


@pytest.mark.parametrize("in_buffers", [False, True], ids=["weights", "buffers"])
@pytest.mark.parametrize(("run", "fields"), RUNS.values(), ids=RUNS)
def test_a_base_that_the_factory_builds_is_never_held_twice(device, run, fields, in_buffers):
    def build(trial):
        def loss(model, batch):
            return faults.cross_entropy(model, batch) + 10 * float(torch.randn(()))

        return faults.workload(faults.mlp(Tables(trial.device, in_buffers)), loss=loss)

    spec, results = replace(spec_of(lr=1e-3, steps=3), **fields), []
    run_trial(faults.healthy, spec_of(steps=2), device)  # libraries make their workspaces
    peak = peak_of(lambda: results.append(run(build, spec, device, id)), device)
    assert results[0].outcome == "stable", results[0].detail
    assert bool(results[0].losses_before) == (spec.steps == 30)
    assert 1 <= peak / (4 * ROWS * COLUMNS) < 1.4


class Packed(torch.Tensor):
    """As torchao's weights: it has no storage, and offers little but a linear layer."""

    def __new__(cls, codes):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float, device=codes.device)

    def __init__(self, codes):
        self.codes = codes

    def __repr__(self):
        return "Packed"

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].codes.to(args[0].dtype) / 99, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        raise NotImplementedError(f"Packed does not implement {func}")


def packed(device):
    layer = nn.Linear(8, 8, bias=False)
    codes = (99 * torch.eye(8)).to(device, torch.int8)
    layer.weight = nn.Parameter(Packed(codes), requires_grad=False)
    return layer


class Float8(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(8).to(device, torch.float8_e4m3fn), False)
        self.norm_weight = nn.Parameter(torch.ones(8).to(device, torch.float8_e5m2), False)
        self.register_buffer("scale", torch.ones(8).to(device, torch.float8_e4m3fn))

    def forward(self, inputs):
        scale = self.scale.to(inputs.dtype) * self.norm_weight.to(inputs.dtype)
        return F.linear(inputs, self.weight.to(inputs.dtype)) * scale


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
@pytest.mark.parametrize("base", [packed, Float8])
def test_a_job_on_a_quantized_base_is_checked_and_diagnosed(
    real_device, tmp_path, unfixed, base, precision
):
    def build(trial, *, value):
        inputs, labels = faults.points()
        inputs[17, 0] = float(value)
        return faults.workload(faults.mlp(base(trial.device)), inputs, labels)

    def checked(value, **config):
        baseline = {"lr": 0.01, "precision": precision, "params": {"value": value}}
        config |= {"baseline": baseline, "device": real_device.type, "confirm": {"runs": 2}}
        return inline.check(build, tmp_path / value, **config)

    healthy = checked("0.5")
    assert (healthy.baseline.verdict, healthy.data_scan.share) == ("go", 1), healthy
    assert not any("not audited" in warning for warning in healthy.warnings)
    found = checked("nan", scan=False).diagnoses[0]
    assert (found.cause, found.samples, found.reproduced) == ("bad_sample", [17], 1)
