"""The plain tensors that hold a tensor's values, and a checksum of their bits."""

import torch
from torch import Tensor, nn

from stabsearch.instrument.tensors import local_shard

PLAIN_TYPES = (Tensor, nn.Parameter)
_WORDS = {1: torch.int8, 2: torch.int16}
_CHUNK = 2**22


def stored_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return this rank's plain tensors behind `tensor`, by name. They share its memory.

    A subclass, such as a quantized weight, may offer no more than a matrix multiplication.
    """
    if type(tensor) in PLAIN_TYPES or nn.parameter.is_lazy(tensor):
        return {name: tensor}
    if (shard := getattr(tensor, "_local_tensor", None)) is not None:
        return stored_parts(name, shard)
    parts: dict[str, Tensor] = {}
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        for key, value in vars(tensor).items():
            if isinstance(value, Tensor):
                parts |= stored_parts(f"{name}.{key}", value)
        return parts
    return {name: tensor.as_subclass(Tensor)}


def fingerprint(tensor: Tensor) -> int:
    """Return Fletcher's checksum of a plain tensor's bits, computed on its own device.

    A tensor's version counter would not do, since a write through `.data` leaves it as it was.
    """
    values = local_shard(tensor)
    if values.is_sparse:
        values = values.coalesce()
    if values.layout is not torch.strided:
        values = values.values()
    if values.is_quantized:
        values = values.int_repr()
    if not values.numel():
        return 0
    flat = values.resolve_conj().contiguous().as_strided([values.numel()], [1])
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    sums = [chunk.cumsum(0).sum() for chunk in words.split(_CHUNK)]
    return int(torch.stack(sums).cumsum(0).sum())
