"""The open jobs' models."""

import math
from itertools import pairwise

import torch
from corpus import ALPHABET, CONTEXT
from torch import Tensor, nn


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def convnet() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=2, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        future = torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)
        self.register_buffer("future", future, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        logits = query @ key.mT / math.sqrt(x.shape[-1])
        return self.mix((logits + self.future).softmax(-1) @ value)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class LanguageModel(nn.Module):
    """A pre-norm transformer over characters."""

    def __init__(self, width: int = 32, blocks: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, ALPHABET)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.characters(text) + self.positions)))


class GatedUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 2 * width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gate(x).relu() * self.up(x))


class GatedNet(nn.Module):
    """A norm follows the gated unit, so nothing in the loss holds the unit's output down."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Linear(196, width)
        self.unit = GatedUnit(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images.flatten(1))
        return self.head(self.norm((x + self.unit(x)).float()))


class DampedNet(nn.Module):
    """An MLP whose body's gradient is multiplied by `damping`, as wav2vec 2.0's encoder's is."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.body = nn.Sequential(*mlp(196, *[width] * 5), nn.ReLU())
        self.head = nn.Linear(width, 10)
        self.damping = 1.0

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)
        return self.head(torch.lerp(features.detach(), features, self.damping))
