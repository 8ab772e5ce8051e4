import pytest
import torch
import torch.nn.functional as F
from gpu.operations import OPERATIONS, result_type
from torch._subclasses import FakeTensorMode

from stabsearch.runners.factory import cuda_emulation
from stabsearch.runners.factory.precision import Precision

FP16 = Precision("fp16-mixed", torch.device("cpu"))


def test_every_operation_that_only_cuda_casts_has_a_rule():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    missing = set(registered("AutocastCUDA")) - set(registered("AutocastCPU"))
    ruled = {*cuda_emulation.TO_FP32, *cuda_emulation.TO_HALF, *cuda_emulation.TO_WIDEST}
    gpu_only = ("cudnn_", "_cudnn_", "_thnn_", "_scaled_dot_product_flash")
    # Older versions of torch have overloads for named tensors, which were never finished.
    names = {name[6:] for name in missing if name.startswith("aten::") and "name" not in name}
    assert len(names) > 50
    assert {name for name in names - ruled if not name.startswith(gpu_only)} == set()


@pytest.mark.parametrize("name", ["fp16-mixed", "bf16-mixed"])
def test_operations_have_the_types_that_cudas_own_autocast_gives_fake_tensors(name):
    if name == "fp16-mixed" and torch.__version__ < "2.5":
        pytest.skip("this torch cannot pad by reflection in fp16 on a CPU")
    precision = Precision(name, torch.device("cpu"))

    def types_on(device):
        return {key: result_type(each, precision.half, device) for key, each in OPERATIONS.items()}

    with precision.autocast():
        plain = types_on("cpu")
        with precision.applied():
            emulated = types_on("cpu")
    # Not `torch.autocast`, which switches itself off where there is no GPU.
    usual = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", precision.half)
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            on_cuda = types_on("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", usual)
    assert "raises" not in on_cuda.values()
    assert emulated == on_cuda != plain


def test_no_operation_that_cuda_casts_is_left_uncast():
    on_cuda = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    assert not {f"aten::{name}" for name in cuda_emulation.NOT_CAST + cuda_emulation.FFTS} & set(
        on_cuda
    )


def test_cross_entropys_log_softmax_stays_half_and_so_may_overflow():
    logits = torch.tensor([[60_000.0, -60_000.0]], dtype=torch.float16)
    with FP16.applied(), FP16.autocast():
        assert F.cross_entropy(logits, torch.tensor([1])).isinf()


def test_an_fft_raises_in_bf16_and_runs_in_fp16():
    bf16 = Precision("bf16-mixed", torch.device("cpu"))
    with bf16.applied(), bf16.autocast(), pytest.raises(RuntimeError, match="BFloat16"):
        torch.fft.rfft(torch.ones(8, dtype=torch.bfloat16))
    with FP16.applied(), FP16.autocast():
        assert torch.fft.rfft(torch.ones(8, dtype=torch.float16))[0] == 8


@pytest.mark.parametrize(
    "operation",
    [
        torch.exp,
        torch.sum,
        lambda x: x**5,
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, (99,)),
    ],
)
def test_what_cuda_runs_in_fp32_does_not_overflow_here(operation):
    values = torch.full((99, 99), 12.0, dtype=torch.float16)
    with FP16.applied(), FP16.autocast():
        result = operation(values)
    assert result.dtype is torch.float32
    assert result.isfinite().all()
    with FP16.autocast():
        assert operation(values).dtype is torch.float16  # the rules end with the trial


def test_matmuls_are_rounded_to_fp16_and_overflow_in_it():
    torch.manual_seed(0)
    left, right = torch.randn(2, 32, 32).half()
    native = left @ right
    with FP16.applied():
        emulated, overflowed = left @ right, (300 * left.abs()) @ (300 * right.abs())
    assert emulated.dtype is torch.float16
    assert (emulated == native).float().mean() > 0.98
    assert overflowed.isinf().all()


@pytest.mark.parametrize("name", ["fp16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_run_in_fp16_as_cudnns_do(name, layer):
    precision, module = Precision(name, torch.device("cpu")), layer(4, 4)
    with precision.applied():
        with precision.autocast():
            output = module(torch.randn(3, 2, 4))[0]
        output.float().sum().backward()
    assert output.dtype is torch.float16
    assert module.weight_ih_l0.grad.abs().sum() > 0


def test_binary_cross_entropy_is_refused_as_on_cuda():
    with FP16.applied(), FP16.autocast(), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(torch.rand(3), torch.rand(3))
