"""A trial beside the job's own loop: its time, and its peak memory."""

import functools
import time
from dataclasses import replace
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn

import stabsearch as ss
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.runners.factory.dry_run import run_dry
from stabsearch.runners.factory.loop import run_trial

LENGTH, BATCH_SIZE = 64, 16
# What fills the memory: a large vocabulary, activations, or the weights and Adam's state.
SHAPES = {"logits": (4096, 32, 1), "activations": (64, 32, 4), "weights": (64, 768, 1)}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = self.mix(self.norm(tokens)).chunk(3, -1)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        return tokens + self.out(scores.softmax(-1) @ value)


def build(trial: ss.TrialContext, shape: tuple[int, int, int], custom: bool) -> ss.Workload:
    vocabulary, width, depth = shape
    blocks = [Block(width) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    optimizer = torch.optim.AdamW(model.to(trial.device).parameters(), lr=trial.lr)
    tokens = torch.randint(vocabulary, (8 * BATCH_SIZE, 4 if width == 768 else LENGTH))

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten())

    def step(ctx: object, batch: list[torch.Tensor]) -> None:
        optimizer.zero_grad()
        ctx.backward(loss(model, batch), optimizer)
        ctx.update(optimizer)

    fields = {"step": step} if custom else {"loss": loss}
    data = torch.utils.data.TensorDataset(tokens)
    return ss.Workload(model=model, data=data, optimizer=optimizer, **fields)


def own_loop(shape: tuple[int, int, int], device: torch.device, steps: int) -> float:
    """The median seconds of a step."""
    settings = {"lr": 1e-3, "warmup_steps": 0, "precision": "fp32", "batch_size": BATCH_SIZE}
    work = build(ss.TrialContext(**settings, seed=0, device=device, job_steps=steps), shape, False)
    durations = []
    for _ in range(steps):
        began = time.perf_counter()
        batch = work.data[torch.randint(len(work.data), (BATCH_SIZE,))]
        work.optimizer.zero_grad()
        loss = work.loss(work.model, [batch[0].to(device, non_blocking=True)])
        loss.backward()
        work.optimizer.step()
        loss.item()
        durations.append(time.perf_counter() - began)
    return median(durations)


def trial(shape, device, steps, kind, custom=False, on_step=id):
    cell = Cell(warmup_steps=0, precision="fp32", batch_size=BATCH_SIZE)
    spec = TrialSpec(settings=cell.at(1e-3), seed=0, steps=steps, job_steps=steps)
    run = run_dry if kind is Kind.PREFLIGHT else run_trial
    factory = functools.partial(build, shape=shape, custom=custom)
    result = run(factory, replace(spec, kind=kind), device, on_step)
    if result.outcome != "stable":
        raise RuntimeError(result.detail)
    return result


def memory_ratios(shape, device, peak_of):
    """A confirmation also samples each layer's output, and the preflight builds a second model."""
    own_loop(shape, device, 2)  # libraries make their workspaces
    own = peak_of(lambda: own_loop(shape, device, 3))
    runs = {
        "confirmation": lambda: trial(shape, device, 3, Kind.CONFIRM),
        "custom step": lambda: trial(shape, device, 3, Kind.SEARCH, custom=True),
        "preflight": lambda: trial(shape, device, 3, Kind.PREFLIGHT),
    }
    return own, {name: round(peak_of(run) / own, 3) for name, run in runs.items()}


def step_seconds(shape, device):
    """Of the job's loop and of a trial. They take turns, since a machine's speed drifts."""
    turns = [
        (own_loop(shape, device, 12), trial(shape, device, 12, Kind.SEARCH).step_seconds)
        for _ in range(3)
    ]
    return [median(each) for each in zip(*turns, strict=True)]
