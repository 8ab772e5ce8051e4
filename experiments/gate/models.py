"""The live jobs' models and losses."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from samples import ALPHABET, CONTEXT
from torch import nn

FUTURE = torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)


def classify(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def reconstruct(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.mse_loss(model(batch[0]), batch[0].flatten(1))


def last_character(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1][:, -1])


def each_character(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def stack(activation: type[nn.Module], *sizes: int) -> nn.Sequential:
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    """One post-norm block."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.1)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.head = nn.Linear(width, ALPHABET)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.characters(text) + self.positions
        query, key, value = self.qkv(x).chunk(3, -1)
        scores = query @ key.mT / x.shape[-1] ** 0.5 + FUTURE
        x = self.norms[0](x + self.mix(scores.softmax(-1) @ value))
        return self.head(self.norms[1](x + self.down(self.up(x).relu())))


class Recurrent(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.characters, self.carry = nn.Embedding(ALPHABET, width), nn.Linear(width, width)
        self.head = nn.Linear(width, ALPHABET)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        first, *rest = self.characters(text).unbind(1)
        states = [first.tanh()]
        for character in rest:
            states.append((character + self.carry(states[-1])).tanh())
        return self.head(torch.stack(states, 1))


def convnet() -> nn.Module:
    first, second = nn.Conv2d(1, 8, 4, stride=2), nn.Conv2d(8, 16, 2, stride=2)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), stack(nn.ReLU, 144, 32, 10))


class Block(nn.Module):
    def __init__(self, width: int, *, pre_norm: bool) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        scores = query @ key.mT / x.shape[-1] ** 0.5 + FUTURE
        return self.mix(scores.softmax(-1) @ value)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.pre_norm:
            x = x + self.attend(self.norms[0](x))
            return x + self.feed_forward(self.norms[1](x))
        x = self.norms[0](x + self.attend(x))
        return self.norms[1](x + self.feed_forward(x))


class LanguageModel(nn.Module):
    """Its embeddings start small, so a post-norm one first learns only the letters' frequencies."""

    def __init__(self, blocks: int, width: int = 32, *, pre_norm: bool = False) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        nn.init.normal_(self.characters.weight, std=0.02)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.blocks = nn.ModuleList(Block(width, pre_norm=pre_norm) for _ in range(blocks))
        self.norm = nn.LayerNorm(width) if pre_norm else nn.Identity()
        self.head = nn.Linear(width, ALPHABET)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.characters(text) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def normalised_convolution(inputs: int, outputs: int, size: int, **options: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    """A stem and one basic block, with BatchNorm."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.stem = normalised_convolution(1, width, 5, stride=3)
        self.first = normalised_convolution(width, width, 3, padding=1)
        self.second = normalised_convolution(width, width, 3, padding=1)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.stem(images).relu()
        x = (x + self.second(self.first(x).relu())).relu()
        return self.head(x.mean((2, 3)))


class LoRA(nn.Module):
    """A frozen layer and a trained update of low rank, with alpha at twice the rank."""

    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * self.up(self.down(x))
