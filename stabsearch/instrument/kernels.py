"""Kernels that are added to torch's dispatcher for the length of a trial.

Unlike a function mode, that reaches inside composite operations and costs the others nothing.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

# An operation's name, the dispatch key, and the kernel.
Kernel = tuple[str, str, Callable[..., Any]]

# The last key before a device's own. Its kernels are given the keys that are left, to redispatch.
BEFORE_DEVICE = "BackendSelect"
_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# Each with the position of its probabilities.
_SAMPLERS = {
    "multinomial": (torch.ops.aten.multinomial.default, 0),
    "bernoulli_.Tensor": (torch.ops.aten.bernoulli_.Tensor, 1),
    "poisson": (torch.ops.aten.poisson.default, 0),
}
# Not the stand-ins with which torch compiles.
_PLAIN = (Tensor, torch.nn.Parameter)
_sampled_nan = torch.tensor(False)


@contextmanager
def registered(kernels: Iterable[Kernel]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
            for name, key, kernel in kernels:
                library.impl(name, kernel, key, with_keyset=key == BEFORE_DEVICE)
        yield
    finally:
        library._destroy()


def on_device(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return operation.redispatch(keys & _DEVICE_KEYS, *args, **kwargs)


def for_accelerators() -> AbstractContextManager[None]:
    return registered(
        [
            ("binary_cross_entropy", BEFORE_DEVICE, _binary_cross_entropy),
            ("_pack_padded_sequence", BEFORE_DEVICE, _pack_padded_sequence),
        ]
    )


def watching_samplers(device: torch.device) -> AbstractContextManager[None]:
    """Note whether each sampler is given a NaN.

    Samplers refuse a NaN and a negative number in the same words.
    """
    global _sampled_nan
    _sampled_nan = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")
    return registered(
        (name, BEFORE_DEVICE, partial(_sampler, operation, position))
        for name, (operation, position) in _SAMPLERS.items()
    )


def sampled_nan() -> bool:
    """Whether the latest sampler was given a NaN or an Inf."""
    return bool(_sampled_nan)


def _sampler(operation: Any, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[position]
    if type(given) in _PLAIN and given.numel() and not given.is_meta:
        # The copy is queued first, so it reaches the host even if the sampler kills the device.
        _sampled_nan.copy_(~(given.detach().max() < math.inf), non_blocking=True)
    return on_device(operation, keys, *args, **kwargs)


def _binary_cross_entropy(
    keys: Any, given: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    """Give a NaN loss for a NaN. CUDA would assert, which costs the worker and all it loaded."""
    valid = (tensor.nan_to_num(0.5, 0.5, 0.5) for tensor in (given, target))
    loss = on_device(torch.ops.aten.binary_cross_entropy.default, keys, *valid, weight, reduction)
    zero_or_nan = (given + target) * 0
    return loss + (zero_or_nan.sum() if reduction else zero_or_nan)


def _pack_padded_sequence(keys: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """Pack with the lengths back on the host, since a trial moves the whole batch."""
    operation = torch.ops.aten._pack_padded_sequence.default
    return on_device(operation, keys, padded, lengths.cpu(), batch_first)
