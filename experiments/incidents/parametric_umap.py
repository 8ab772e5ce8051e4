"""The Parametric UMAP incident: training that fails only with state from an earlier fit.

stabsearch run configs/umap.yaml

The earlier fit met one overflowing gradient. Its weights were restored from the last good
checkpoint, but the optimizer was kept, and with it the moments that the overflow had reached.
"""

import copy

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss


@ss.cached
def neighbours() -> TensorDataset:
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    nearest = NearestNeighbors(n_neighbors=1).fit(images).kneighbors(return_distance=False)
    return TensorDataset(images, images[nearest[:, 0]])


def umap_loss(encoder: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    """Pull neighbours together in the plane, and push other points apart."""
    points, near = encoder(batch[0]), encoder(batch[1])
    close = (points - near).square().sum(1)
    far = (points - near.roll(1, 0)).square().sum(1)
    return (close.log1p() + far.log1p() - (far + 1e-3).log()).mean()


@ss.cached
def earlier_fit() -> tuple[nn.Module, dict]:
    encoder = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 2))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-4)
    for step in range(6):
        good = copy.deepcopy(encoder)
        optimizer.zero_grad()
        umap_loss(encoder, neighbours()[step * 64 : step * 64 + 64]).backward()
        if step == 5:
            encoder[0].weight.grad[3, 20] = float("inf")
        optimizer.step()
    return good, optimizer.state_dict()


def build(trial: ss.TrialContext) -> ss.Workload:
    encoder, state = copy.deepcopy(earlier_fit())
    optimizer = torch.optim.Adam(encoder.parameters())
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"] = trial.lr  # loading the state put the old rate back
    return ss.Workload(model=encoder, data=neighbours(), loss=umap_loss, optimizer=optimizer)
