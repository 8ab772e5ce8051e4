"""The CLIP incident: a contrastive model whose checkpoint has fp16 weights.

stabsearch check configs/clip.yaml
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss


@ss.cached
def halves() -> TensorDataset:
    """The top and the bottom of each handwritten digit, standing for a picture and its caption."""
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 0.6
    return TensorDataset(*images.chunk(2, dim=1))


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(2)
        )
        self.logit_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, top: torch.Tensor, bottom: torch.Tensor) -> torch.Tensor:
        left, right = F.normalize(self.towers[0](top)), F.normalize(self.towers[1](bottom))
        logits, matches = self.logit_scale.exp() * left @ right.T, torch.arange(len(top))
        matches = matches.to(logits.device)
        return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2


def build(trial: ss.TrialContext) -> ss.Workload:
    model = TwoTowers().half()  # as the checkpoint was saved
    return ss.Workload(
        model=model,
        data=halves(),
        drop_last=True,
        loss=lambda model, batch: model(*batch),
        optimizer=torch.optim.Adam(model.parameters(), lr=trial.lr, betas=(0.9, 0.98)),
    )
