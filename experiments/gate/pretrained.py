"""The weights that fine-tunes and the resumed job start from.

`python experiments/gate/pretrained.py` trains them again. They are committed, since the truths
hold for these very weights.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from factory import Job
from models import LanguageModel, LoRA, classify, each_character, stack
from plain_job import Run
from samples import clothes, five_classes, source_code
from torch import Tensor, nn

FOLDER = Path(__file__).with_name("weights")
TEXT = Job(
    partial(LanguageModel, 1, pre_norm=True),
    source_code,
    each_character,
    "AdamW",
    "cosine",
    job_steps=12_000,
)
IMAGES = Job(
    partial(stack, nn.ReLU, 196, 64, 64, 5),
    partial(five_classes, 0),
    classify,
    "AdamW",
    "cosine",
    job_steps=6000,
)
INTERRUPTED = Job(partial(stack, nn.ReLU, 196, 32, 32, 10), clothes, classify, "AdamW", "cosine")
CHECKPOINT_STEP = 10_000


def load(name: str) -> dict[str, Tensor]:
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return {key: torch.tensor(array).float() for key, array in arrays.items()}


def restored(job: Job, name: str) -> nn.Module:
    model = job.model()
    model.load_state_dict(load(name))
    return model


def text_model() -> nn.Module:
    """Trained on source code."""
    return restored(TEXT, "text")


def text_lora() -> nn.Module:
    model = text_model().requires_grad_(False)
    for block in model.blocks:
        block.qkv = LoRA(block.qkv)
        block.feed_forward[2] = LoRA(block.feed_forward[2])
    return model


def image_model() -> nn.Module:
    """Trained on five classes of clothes, and given a new head for the other five."""
    model = restored(IMAGES, "images")
    model[-1].reset_parameters()
    return model


def image_lora() -> nn.Module:
    model = image_model()
    for layer in (1, 3):
        model[layer] = LoRA(model[layer].requires_grad_(False))
    return model


def resumed_model() -> nn.Module:
    return restored(INTERRUPTED, "checkpoint")


def resumed_optimizer_state() -> dict[int, dict[str, Tensor]]:
    state = {}
    for key, value in load("checkpoint_optimizer").items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value
    return state


def train(job: Job, lr: float, steps: int) -> Run:
    run = Run(job, lr, 0, job.job_steps, job.warmup_steps).train_to(steps)
    print(f"Held-out loss {run.held_out_loss():.4f} after {steps} steps")
    return run


def save_weights(name: str, run: Run) -> None:
    weights = {key: each.half() for key, each in run.work.model.state_dict().items()}
    np.savez_compressed(FOLDER / name, **weights)


if __name__ == "__main__":
    torch.set_num_threads(1)
    FOLDER.mkdir(exist_ok=True)
    save_weights("text", train(TEXT, 4e-3, TEXT.job_steps))
    save_weights("images", train(IMAGES, 3e-3, IMAGES.job_steps))
    interrupted = train(INTERRUPTED, 3e-3, CHECKPOINT_STEP)
    save_weights("checkpoint", interrupted)
    moments = {
        f"{index}.{name}": value
        for index, state in interrupted.work.optimizer.state_dict()["state"].items()
        for name, value in state.items()
    }
    np.savez_compressed(FOLDER / "checkpoint_optimizer", **moments)
