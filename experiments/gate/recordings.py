"""Public recordings of real jobs, each at several learning rates, in one form.

The folder of tables is not part of the repository. It holds one .npz for each job, in

    deepobs/          Schneider, Balles and Hennig, arXiv 1903.05499 (MIT)
    curves/schaipp/   Schaipp and others, arXiv 2501.18965 (MIT)
    curves/stepback/  Schaipp and others, arXiv 2305.07583 (BSD-3-Clause)
    curves/kalra/     Kalra and Barkeshli, arXiv 2406.09405 (MIT)
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# A run that ends within this share of the way from a constant guess to the best loss has failed.
DEAD_SHARE = 0.1
VAE_CONSTANT_LOSS = 68.3
# The tokens' frequencies were not published. This is where the one run that diverged ended.
TEXT_CONSTANT_LOSS = 7.6
VOCABULARY = 50_304
CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet32": 1000}
STEPS_IN_30_EPOCHS = 30 * 390


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Curves are indexed by rate and reading, and are not finite where a run had broken."""

    source: str
    name: str
    rates: np.ndarray
    job_steps: int
    # DeepOBS has only the job's first tenth, and no held-out curve.
    steps: np.ndarray
    train_loss: np.ndarray
    val_steps: np.ndarray
    val_loss: np.ndarray
    # Before any update. Where it was not recorded, that of a uniform guess.
    initial_loss: float
    constant_loss: float
    # By rate: the loss that a run is judged by, and the one that it ended with.
    recorded_loss: np.ndarray
    last_loss: np.ndarray
    optimizer: str
    schedule: str
    warmup: int
    norm: str
    weight_decay: float
    # Its rates start at or above the best one.
    limits_only: bool = False

    @property
    def failed(self) -> np.ndarray:
        """By rate. It includes a rate so low that nothing was learnt."""
        progress = self.constant_loss - np.nanmin(self.recorded_loss)
        return ~(self.last_loss < self.constant_loss - DEAD_SHARE * progress)

    @property
    def final_loss(self) -> np.ndarray:
        """By rate, with a constant guess's for the runs that failed."""
        return np.where(self.failed, self.constant_loss, self.recorded_loss)

    @property
    def best_is_bracketed(self) -> bool:
        return not self.limits_only and 0 < self.final_loss.argmin() < len(self.rates) - 1

    @property
    def best_rate(self) -> float:
        """The vertex of a parabola through the lowest loss and its neighbours, if both trained."""
        best = int(self.final_loss.argmin())
        near = slice(best - 1, best + 2)
        if not self.best_is_bracketed or self.failed[near].any():
            return float(self.rates[best])
        curve, slope, _ = np.polyfit(np.log2(self.rates[near]), self.final_loss[near], 2)
        return float(2 ** (-slope / (2 * curve)))

    @property
    def limit_bracket(self) -> tuple[float, float] | None:
        """The rates on each side of the first failure above the best rate."""
        for index in range(self.final_loss.argmin() + 1, len(self.rates)):
            if self.failed[index]:
                return float(self.rates[index - 1]), float(self.rates[index])
        return None

    @property
    def limit(self) -> float | None:
        return self.limit_bracket and math.sqrt(math.prod(self.limit_bracket))

    def progress_lost(self, lr: float) -> float:
        """The loss above the best, as a share of the way from the best to a constant guess.

        It is interpolated between rates that trained. Beside a failure, the nearer rate counts.
        """
        position = np.interp(math.log(lr), np.log(self.rates), np.arange(len(self.rates)))
        if self.failed[[math.floor(position), math.ceil(position)]].any():
            position = round(position)
        loss = np.interp(position, np.arange(len(self.rates)), self.final_loss)
        best = self.final_loss.min()
        return float((loss - best) / (self.constant_loss - best))

    def share_of_peak(self, steps: np.ndarray) -> np.ndarray:
        """The schedule at these steps, which count from 1, rebuilt from its name."""
        done = np.clip((steps - self.warmup) / (self.job_steps - self.warmup), 0, 1)
        cosine = re.fullmatch(r"cos(?:ine to )?(\d+)%?", self.schedule)
        cooldown = re.fullmatch(r"wsd([\d.]+)(linear|sqrt)", self.schedule)
        if cosine:
            floor = int(cosine[1]) / 100
            share = floor + (1 - floor) * (1 + np.cos(np.pi * done)) / 2
        elif cooldown:
            cooled = np.clip(1 - (1 - steps / self.job_steps) / float(cooldown[1]), 0, 1)
            share = 1 - (np.sqrt(cooled) if cooldown[2] == "sqrt" else cooled)
        elif self.schedule == "x0.7 every 30 epochs":
            share = 0.7 ** ((steps - 1) // STEPS_IN_30_EPOCHS)
        elif self.schedule == "constant":
            share = 1.0
        else:
            raise ValueError(f"{self.name} has an unknown schedule: {self.schedule}")
        return share * np.minimum(1, steps / max(1, self.warmup))

    @property
    def mean_share_of_peak(self) -> float:
        return float(self.share_of_peak(np.arange(1, self.job_steps + 1)).mean())


def read_deepobs(path: Path) -> Recording:
    """It is judged by its training loss, which includes an L2 penalty but for the VAE."""
    table = np.load(path)
    problem, optimizer = path.stem.split("-")
    with np.errstate(over="ignore"):
        losses = np.exp(table["log_losses"].astype(float))
    return Recording(
        source="deepobs",
        name=path.stem,
        rates=table["rates"],
        job_steps=int(table["job_steps"]),
        steps=np.arange(1, losses.shape[1] + 1),
        train_loss=losses,
        val_steps=np.empty(0, int),
        val_loss=np.empty((len(losses), 0)),
        initial_loss=float(losses[0, 0]),
        constant_loss=VAE_CONSTANT_LOSS if problem == "fmnist_vae" else math.log(10),
        recorded_loss=table["final_loss"],
        last_loss=table["final_loss"],
        optimizer={"momentum": "sgd-m"}.get(optimizer, optimizer),
        schedule="constant",
        warmup=0,
        norm="batch" if problem == "svhn_wrn164" else "none",
        weight_decay={"cifar10_3c3d": 2e-3, "svhn_wrn164": 5e-4, "fmnist_vae": 0.0}[problem],
    )


def read_curves(path: Path) -> Recording:
    table = np.load(path)
    source = path.parent.name
    note = json.loads(str(table["note"]))
    steps, train_loss, val_loss = table["steps"], table["train_loss"], table["val_loss"]
    val_steps = steps
    if source == "schaipp":
        # Here NaN means that a reading was not logged.
        logged = np.isfinite(train_loss).all(0)
        evaluated = np.isfinite(val_loss).all(0)
        steps, train_loss = steps[logged], train_loss[:, logged]
        val_steps, val_loss = val_steps[evaluated], val_loss[:, evaluated]
        recorded_loss = last_loss = table["final_val_loss"]
        initial_loss, constant_loss = math.log(VOCABULARY), TEXT_CONSTANT_LOSS
    else:
        classes = 10 if source == "kalra" else CLASSES[path.stem.split("_")[0]]
        initial_loss = constant_loss = math.log(classes)
        last_loss = val_loss[:, -1]
        # These overfit, so they are judged as if they had been stopped at their best epoch.
        recorded_loss = np.fmin.reduce(val_loss, 1) if source == "stepback" else last_loss
    return Recording(
        source=source,
        name=path.stem,
        rates=table["rates"],
        job_steps=int(table["job_steps"]),
        steps=steps,
        train_loss=train_loss,
        val_steps=val_steps,
        val_loss=val_loss,
        initial_loss=initial_loss,
        constant_loss=constant_loss,
        recorded_loss=recorded_loss,
        last_loss=last_loss,
        optimizer=note["optimizer"],
        schedule=note["schedule"],
        warmup=note["warmup"],
        norm=note["norm"],
        weight_decay=float(note["weight_decay"]),
        limits_only=source == "kalra",
    )


def load(folder: Path) -> list[Recording]:
    recordings = [read_deepobs(path) for path in sorted(folder.glob("deepobs/*.npz"))]
    for source in ("schaipp", "stepback", "kalra"):
        recordings += map(read_curves, sorted(folder.glob(f"curves/{source}/*.npz")))
    if not recordings:
        raise FileNotFoundError(f"{folder} has no recordings in deepobs/ or curves/.")
    return recordings
