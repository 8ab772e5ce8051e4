"""Make half precision on a CPU behave as it does on CUDA, at a bearable speed."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stabsearch.instrument.kernels import BEFORE_DEVICE, Kernel, on_device, registered

# Operations that CUDA's autocast casts and the CPU's does not.
TO_FP32 = """
    acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 frobenius_norm.dim
    group_norm layer_norm linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log
    log10 log1p log2 log_softmax.int logsumexp native_layer_norm norm.Scalar norm.ScalarOpt_dim
    nuclear_norm nuclear_norm.dim pdist pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal
    renorm rms_norm rsqrt sinh softmax.int softplus sum sum.dim_IntList tan upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
""".split()  # noqa: SIM905
TO_HALF = """
    _convolution addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv
    rnn_relu_cell rnn_tanh_cell
""".split()  # noqa: SIM905
TO_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905
# cuDNN's recurrent layers, which autocast runs in fp16 even when it is asked for bf16.
TO_FP16 = [
    f"{cell}.{form}"
    for cell in ("lstm", "gru", "rnn_relu", "rnn_tanh")
    for form in ("input", "data")
]
# Only the CPU's autocast widens these. Left alone they stay half, or raise, as on CUDA.
NOT_CAST = """
    cross_entropy_loss adaptive_avg_pool3d adaptive_max_pool3d max_pool3d max_unpool2d max_unpool3d
    fractional_max_pool2d fractional_max_pool3d reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d replication_pad3d cholesky cholesky_inverse cholesky_solve geqrf inverse
    linalg_cholesky linalg_cholesky_ex linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
    linalg_inv linalg_inv_ex linalg_lstsq linalg_qr linalg_solve linalg_svd linalg_svdvals pinverse
    qr svd triangular_solve quantile quantile.scalar nanquantile nanquantile.scalar
""".split()  # noqa: SIM905
# Likewise, but CUDA has these in fp16 and the CPU does not. So only bf16 is left to raise.
FFTS = ["stft", "stft.center", "fft_hfft", "fft_ihfft"]
FFTS += [f"fft_{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")]
# Matrix multiplications that a CPU computes slowly in half precision.
MATMULS = """
    mm addmm bmm baddbmm addbmm mv addmv convolution convolution_backward
""".split()  # noqa: SIM905

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_KEY = "AutocastCPU"
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


@contextmanager
def cuda_rules_on_cpu(half: torch.dtype) -> Iterator[None]:
    # oneDNN is slow in fp16, or raises.
    with _onednn(allowed=half is torch.bfloat16), registered(_kernels(half)):
        yield


@contextmanager
def _onednn(*, allowed: bool) -> Iterator[None]:
    backend: Any = torch.backends.mkldnn
    was_enabled = backend.enabled
    backend.enabled = was_enabled and allowed
    try:
        yield
    finally:
        backend.enabled = was_enabled


def _kernels(half: torch.dtype) -> Iterator[Kernel]:
    for names, dtype in [(TO_FP32, torch.float32), (TO_HALF, half), (TO_WIDEST, None)]:
        for name, operation in _operations(names):
            yield name, _KEY, functools.partial(_autocast, operation, dtype)
    for name, operation in _operations(TO_FP16):
        yield name, _KEY, functools.partial(_recur_in_fp16, operation)
    for name, _ in _operations(NOT_CAST + FFTS if half is torch.bfloat16 else NOT_CAST):
        yield name, _KEY, torch.library.fallthrough_kernel
    yield "binary_cross_entropy", _KEY, _refuse_as_cuda_does
    slow = half is torch.float16 or not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for name, operation in _operations(MATMULS if slow else []):
        yield name, BEFORE_DEVICE, functools.partial(_multiply_in_fp32, operation)


def _operations(names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        base, _, overload = name.partition(".")
        if hasattr(torch.ops.aten, base):  # older versions of torch lack a few
            yield name, getattr(getattr(torch.ops.aten, base), overload or "default")


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CASTABLE


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if _is_castable(value) else value


def _autocast(operation: Any, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        dtypes = [value.dtype for value in args if _is_castable(value)]
        dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operation(*_cast(args, dtype), **kwargs)


def _recur_in_fp16(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """oneDNN has no fp16 LSTM on most CPUs, and raises where torch's own kernel works."""
    with _onednn(allowed=False):
        return _autocast(operation, torch.float16, *args, **kwargs)


def _refuse_as_cuda_does(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def _multiply_in_fp32(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Sum in fp32 and round once, as a GPU's tensor cores do."""
    dtypes = {value.dtype for value in args if isinstance(value, torch.Tensor)}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return on_device(operation, keys, *args, **kwargs)
    return _cast(on_device(operation, keys, *_cast(args, torch.float32), **kwargs), dtypes.pop())
