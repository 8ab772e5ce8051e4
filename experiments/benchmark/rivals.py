"""Other ways to pick a setting for the long job, each with its cost in steps."""

import itertools
import logging
import math
import tempfile
import warnings

import lightning
import numpy as np
import torch
from lightning.pytorch.tuner import Tuner
from optuna.samplers import TPESampler
from peers import optuna_search, spend
from problems import settings_of
from replay import Replay

import stabsearch as ss

OPTUNA_COST = 40


# What someone who sweeps only the rate might keep fixed.
USUAL_CELL = (15, "fp32", 32)


def optuna_best(replay: Replay, rng: np.random.Generator) -> tuple[dict, int]:
    draws = spend(optuna_search(TPESampler)(replay, rng), OPTUNA_COST * replay.problem.steps)
    cell, lr, _ = min(draws, key=lambda draw: np.nan_to_num(draw[2].final_loss, nan=math.inf))
    return settings_of(cell, lr), sum(run.steps for _, _, run in draws)


def ladder(replay: Replay, rng: np.random.Generator) -> tuple[dict, int]:
    """Three rates a decade apart by three seeds; the best mean loss of those that never failed."""
    problem, cell = replay.problem, USUAL_CELL
    rates = (0.01, 0.1, 1.0) if problem.optimizer == "SGD" else (1e-4, 1e-3, 1e-2)
    runs = {lr: [replay.draw(cell, lr, rng)[1] for _ in range(3)] for lr in rates}
    sound = [lr for lr in rates if not any(run.failed for run in runs[lr])] or rates[:1]
    best = min(sound, key=lambda lr: np.mean([run.final_loss for run in runs[lr]]))
    return settings_of(cell, best), sum(run.steps for run in itertools.chain(*runs.values()))


class Wrapped(lightning.LightningModule):
    def __init__(self, work: ss.Workload) -> None:
        super().__init__()
        self.work, self.model, self.lr = work, work.model, 1e-3

    def training_step(self, batch: list, index: int) -> torch.Tensor:
        return self.work.loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.work.optimizer


def lr_find(replay: Replay, rng: np.random.Generator) -> tuple[dict, int]:
    problem, seed = replay.problem, int(rng.integers(2**31))
    settings = settings_of(USUAL_CELL, 1e-3)
    torch.manual_seed(seed)
    work = problem.build(ss.TrialContext(**settings, seed=seed, device="cpu", job_steps=1000))
    loader = torch.utils.data.DataLoader(work.data, settings["batch_size"], shuffle=True)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=folder, max_epochs=10, **quiet
        )
        found = Tuner(trainer).lr_find(Wrapped(work), loader, update_attr=False)
    return settings | {"lr": found.suggestion()}, len(found.results["lr"])


RIVALS = {
    "Optuna's best trial": optuna_best,
    "Lightning's lr_find": lr_find,
    "Ladder, 3 x 3": ladder,
}
