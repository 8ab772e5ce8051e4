"""The live jobs' data. The images need Debian's dataset-fashion-mnist."""

import gzip
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import stabsearch as ss

FASHION = Path("/usr/share/datasets/fashion-mnist")
ALPHABET, CONTEXT, HELD_OUT = 96, 8, 4096
Split = tuple[TensorDataset, TensorDataset]


@ss.cached
def clothes() -> Split:
    """Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (MIT), pooled to 14 x 14."""

    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    def part(prefix: str, size: int | None) -> TensorDataset:
        images = read(f"{prefix}-images-idx3", 16).view(-1, 1, 28, 28)[:size] / 255
        labels = read(f"{prefix}-labels-idx1", 8)[:size].long()
        return TensorDataset((F.avg_pool2d(images, 2) - 0.29) / 0.33, labels)

    return part("train", None), part("t10k", HELD_OUT)


@ss.cached
def five_classes(first: int) -> Split:
    """The clothes of five classes from `first` on, labelled from 0."""

    def chosen(part: TensorDataset) -> TensorDataset:
        images, labels = part.tensors
        rows = (first <= labels) & (labels < first + 5)
        return TensorDataset(images[rows], labels[rows] - first)

    return tuple(map(chosen, clothes()))


def passages(text: bytes) -> Split:
    """Shuffled passages, as characters and the ones that follow them."""
    codes = torch.tensor(np.frombuffer(text, np.uint8)).long().clamp(32, 127) - 32
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    rows = rows[torch.randperm(len(rows))]
    parts = rows[HELD_OUT:], rows[:HELD_OUT]
    return tuple(TensorDataset(part[:, :-1], part[:, 1:]) for part in parts)


@ss.cached
def source_code() -> Split:
    """Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return passages(b" ".join(b" ".join(path.read_bytes().split()) for path in files))


@ss.cached
def prose(size: int | None = None, *, capitals: bool = False) -> Split:
    """Python's language reference, of which `size` passages are for training."""
    text = b" ".join(" ".join(topics.values()).encode().split())
    data, validation = passages(text.upper() if capitals else text)
    return TensorDataset(*data[:size]), validation
