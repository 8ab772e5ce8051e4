"""Character-level language models: transformers under AdamW and an LSTM under SGD."""

import torch
import torch.nn.functional as F
from corpora import ALPHABET, manual_passages
from torch import nn

import stabsearch as ss

CONTEXT = 16
WIDTH = 32


class Block(nn.Module):
    """A post-norm block, the kind that is known to need a warmup."""

    def __init__(self, qk_norm: bool) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.qk_norm = nn.LayerNorm(WIDTH // 2) if qk_norm else nn.Identity()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(self.qk_norm(q), self.qk_norm(k), v, is_causal=True)
        x = self.norms[0](x + self.mix(heads.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, qk_norm: bool) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        self.blocks = nn.Sequential(Block(qk_norm), Block(qk_norm))
        self.head = nn.Linear(WIDTH, ALPHABET)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.characters(text) + self.positions))


class Causal(nn.Module):
    def __init__(self, layer: nn.TransformerEncoderLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(
            x, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True
        )


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, ALPHABET)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.characters(text))[0])


def next_character(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    text, following = batch
    return F.cross_entropy(model(text).flatten(0, 1), following.flatten())


def transformer(trial: ss.TrialContext, *, qk_norm: bool = False) -> ss.Workload:
    model = Transformer(qk_norm)
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)
    data = manual_passages(CONTEXT)
    return ss.Workload(model=model, data=data, loss=next_character, optimizer=optimizer)


def pre_norm(trial: ss.TrialContext, *, norm: bool = True) -> ss.Workload:
    """Torch's own layers, four of them, with their LayerNorms or without."""
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
        for _ in range(4)
    ]
    for layer in () if norm else layers:
        layer.norm1 = layer.norm2 = nn.Identity()
    model = Transformer(qk_norm=False)
    model.blocks = nn.Sequential(*map(Causal, layers), *[nn.LayerNorm(WIDTH)] * norm)
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)
    data = manual_passages(CONTEXT)
    return ss.Workload(model=model, data=data, loss=next_character, optimizer=optimizer)


def lstm(trial: ss.TrialContext) -> ss.Workload:
    model = Recurrent()
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9)
    data = manual_passages(CONTEXT)
    return ss.Workload(model=model, data=data, loss=next_character, optimizer=optimizer)
