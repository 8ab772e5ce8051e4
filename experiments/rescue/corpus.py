"""The jobs' data, from Debian's dataset-fashion-mnist and fortunes. It imports no stabsearch."""

import functools
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FASHION = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")
ALPHABET = 96
CONTEXT = 16
PIXEL_MEAN = 0.29
PIXEL_STD = 0.33
Pairs = tuple[Tensor, Tensor]


@functools.cache
def clothes() -> tuple[Pairs, Pairs]:
    """Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (MIT), pooled to 14 x 14."""

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    def part(prefix: str) -> Pairs:
        images = read(f"{prefix}-images-idx3", 16).view(-1, 1, 28, 28)
        pooled = torch.cat([F.avg_pool2d(chunk / 255, 2) for chunk in images.split(1000)])
        return (pooled - PIXEL_MEAN) / PIXEL_STD, read(f"{prefix}-labels-idx1", 8).long()

    return part("train"), part("t10k")


@functools.cache
def fortunes() -> tuple[Pairs, Pairs]:
    """Passages of characters, and the characters that follow them. Every 20th is held out."""
    names = ("computers", "cookie", "definitions", "people", "science")
    words = b" ".join((FORTUNES / name).read_bytes() for name in names).split()
    codes = torch.tensor(np.frombuffer(b" ".join(words), np.uint8)).long().clamp(32, 127) - 32
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    held = torch.arange(len(rows)) % 20 == 0
    return (rows[~held, :-1], rows[~held, 1:]), (rows[held, :-1], rows[held, 1:])
