"""The worked example of docs/guard.md, and its picture.

python experiments/figures/guard_example.py
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import stabsearch as ss
from stabsearch.cli.starter.workload import build

LR, JUMP_STEP, JUMP = 0.003, 600, 300


def train(losses: list[float]) -> None:
    """A schedule with a slip in it: at one step the learning rate jumps."""
    torch.manual_seed(0)
    settings = {"lr": LR, "warmup_steps": 0, "precision": "fp32", "batch_size": 64}
    job = build(ss.TrialContext(**settings, seed=0, device="cpu", job_steps=2000))
    guard = ss.Guard(job.model, job.optimizer)
    for step in range(1, 2001):
        job.optimizer.param_groups[0]["lr"] = LR * (JUMP if step >= JUMP_STEP else 1)
        loss = job.loss(job.model, job.data[torch.randint(len(job.data), (64,))])
        job.optimizer.zero_grad()
        loss.backward()
        job.optimizer.step()
        losses.append(loss.item())
        guard.step(loss)


def draw(losses: list[float], broke: ss.TrainingBroke) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, color="#0072B2", lw=0.8)
    began, fired = broke.first_bad_step, broke.step
    axes.axvspan(began, fired, color="#f8dcc6", label="the time that it is given to recover")
    axes.axvline(began, color="#D55E00", ls="--", label=f"first_bad_step: {began}")
    axes.axvline(fired, color="black", label=f"step, where the guard raises: {fired}")
    axes.set(yscale="log", xlabel="step", ylabel="loss")
    axes.set_yticks([0.3, 1, 3, 10], ["0.3", "1", "3", "10"])
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(Path(__file__).parents[2] / "docs" / "guard.png", dpi=110)


if __name__ == "__main__":
    seen: list[float] = []
    try:
        train(seen)
    except ss.TrainingBroke as error:
        print(error)
        draw(seen, error)
