"""Make half precision on a CPU behave as it does on CUDA, at a bearable speed.

Both work by adding kernels to torch's dispatcher for the length of a trial. Unlike a function
mode, that reaches inside composite operations and costs the other operations nothing.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
    rnn_relu_cell rnn_tanh_cell lstm.input lstm.data gru.input gru.data rnn_relu.input
    rnn_relu.data rnn_tanh.input rnn_tanh.data
""".split()  # noqa: SIM905
TO_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905
# Matrix multiplications that a CPU computes slowly in half precision.
MATMULS = """
    mm addmm bmm baddbmm addbmm mv addmv convolution convolution_backward
""".split()  # noqa: SIM905

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@contextmanager
def cuda_rules_on_cpu(half: torch.dtype) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    slow = half is torch.float16 or not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
        for names, dtype in [(TO_FP32, torch.float32), (TO_HALF, half), (TO_WIDEST, None)]:
            for name, operation in _operations(names):
                library.impl(name, functools.partial(_autocast, operation, dtype), "AutocastCPU")
        library.impl("binary_cross_entropy", _refuse_as_cuda_does, "AutocastCPU")
        for name, operation in _operations(MATMULS if slow else []):
            kernel = functools.partial(_multiply_in_fp32, operation, half)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _operations(names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        base, _, overload = name.partition(".")
        if hasattr(torch.ops.aten, base):  # older versions of torch lack a few
            yield name, getattr(getattr(torch.ops.aten, base), overload or "default")


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
    )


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


def _refuse_as_cuda_does(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def _multiply_in_fp32(
    operation: Any, half: torch.dtype, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    """Sum in fp32 and round once, as a GPU's tensor cores do."""
    keys = keys & _BELOW_BACKEND_SELECT
    if any(isinstance(value, torch.Tensor) and value.dtype is not half for value in args):
        return operation.redispatch(keys, *args, **kwargs)
    return _cast(operation.redispatch(keys, *_cast(args, torch.float32), **kwargs), half)
