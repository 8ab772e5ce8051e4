"""Torch's process-wide tf32 flags. It has an old set and a new one, and raises if they disagree."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def set_flags(*, matmul: bool, convolutions: bool) -> None:
    """Allow or forbid tf32, whatever the factory set and through whichever flags."""
    for holder in _new_flags():
        holder.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = matmul
    torch.backends.cudnn.allow_tf32 = convolutions


@contextmanager
def flags_restored() -> Iterator[None]:
    new = [(holder, holder.fp32_precision) for holder in _new_flags()]
    matmul = "highest"
    convolutions = True
    with suppress(RuntimeError):  # the new flags alone were set
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = torch.backends.cudnn.allow_tf32
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = convolutions
        for holder, value in new:
            holder.fp32_precision = value


def _new_flags() -> list[Any]:
    """The holders of torch 2.9's flags. Each parent precedes the children that it overwrites."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    cudnn = backends.cudnn
    return [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
