"""The OneTrainer incident: a folder of image files, of which a few decode to bad values.

stabsearch run configs/onetrainer.yaml

The folder is written on first use: handwritten digits as floating-point TIFF files, three of them
exported with NaN where a pixel was transparent. They all open, and all look fine in a viewer.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import stabsearch as ss

DAMAGED = (41, 207, 388)


@ss.cached
def image_folder() -> Path:
    folder = Path(tempfile.gettempdir(), "stabsearch-example-images")
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        for number, pixels in enumerate(load_digits().images[:400].astype(np.float32) / 16):
            if number in DAMAGED:
                pixels[0, :2] = np.nan
            if not (path := folder / f"digit_{number:03}.tiff").exists():
                Image.fromarray(pixels).save(path)
    return folder


class Pictures(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.tiff"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        with Image.open(self.paths[index]) as image:
            return {"pixels": torch.tensor(np.array(image)).flatten() * 2 - 1}


def denoising_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    noise = torch.randn_like(batch["pixels"])
    return F.mse_loss(model(batch["pixels"] + noise), noise)


def build(trial: ss.TrialContext) -> ss.Workload:
    model = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64))
    return ss.Workload(model=model, data=Pictures(image_folder()), loss=denoising_loss)
