"""A bad sample is named by its index in the user's own data set, and no clean one is named."""

import math

import numpy as np
import pytest
import torch
from inline import check, faults
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

import stabsearch as ss

BAD = 301


class Transformed:
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[index]


def split(data):
    parts = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
    return next(part for part in parts if BAD in part.indices)


SPLITS = {
    "random_split": lambda data: {"data": split(data)},
    "nested": lambda data: {"data": Subset(Subset(data, range(200, 512)), torch.arange(50, 300))},
    "loader": lambda data: {"batches": DataLoader(split(data), 32, shuffle=True)},
    "wrapped": lambda data: {"data": Transformed(split(data))},
    "folds": lambda data: {
        "data": ConcatDataset([Subset(data, range(100)), Subset(data, range(200, 400))])
    },
}


def factory(value, fields):
    def build(trial):
        inputs, labels = faults.points()
        inputs[BAD, 0] = value
        given = {"loss": faults.cross_entropy} | fields(TensorDataset(inputs, labels))
        return ss.Workload(model=faults.mlp(), **given)

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scan"), [*((name, True) for name in SPLITS), ("random_split", False)]
)
def test_a_nan_is_named_by_its_row_before_the_split(tmp_path, unfixed, name, scan):
    config = {"baseline": {"lr": 0.01}, "confirm": False} | ({} if scan else {"scan": False})
    found = check(factory(math.nan, SPLITS[name]), tmp_path, **config).diagnoses[0]
    assert (found.cause, found.samples) == ("bad_sample", [BAD])
    assert "there are more" not in found.advice
    saved = np.load(tmp_path / found.evidence["batch_file"])
    if "samples" in saved:
        assert saved["samples"][np.isnan(saved["batch[0]"]).any(1)].tolist() == [BAD]


def listed(data):
    return {
        "data": data,
        "collate": lambda samples: tuple(map(list, zip(*samples, strict=True))),
        "loss": lambda model, batch: faults.cross_entropy(model, list(map(torch.stack, batch))),
    }


def time_major(data):
    return {
        "data": data,
        "collate": lambda samples: [torch.stack(each, -1) for each in zip(*samples, strict=True)],
        "loss": lambda model, batch: faults.cross_entropy(model, [batch[0].T, batch[1]]),
    }


@pytest.mark.parametrize("fields", [SPLITS["random_split"], listed, time_major])
def test_an_extreme_sample_is_named_alone(tmp_path, unfixed, fields):
    result = check(factory(1e6, fields), tmp_path, baseline={"lr": 1e-4}, confirm=False)
    assert f"the sample at index {BAD} of" in repr(result)
