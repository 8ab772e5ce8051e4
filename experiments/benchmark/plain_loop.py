"""A training loop that shares no code with stabsearch's: the benchmark's independent judge."""

import math
from collections.abc import Callable, Iterator

import torch

import stabsearch as ss


def shuffled_batches(data: torch.utils.data.Dataset, size: int, seed: int) -> Iterator[tuple]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(data), generator=generator).split(size):
            yield data[rows]


def train(build: Callable, settings: dict, seed: int, steps: int) -> list[float]:
    return list(losses_of(build, settings, seed, steps))


def losses_of(build: Callable, settings: dict, seed: int, steps: int) -> Iterator[float]:
    """The loss at each step, up to and including the first that is not finite."""
    torch.manual_seed(seed)
    axes = {name: settings[name] for name in ("lr", "warmup_steps", "precision", "batch_size")}
    work = build(ss.TrialContext(**axes, seed=seed, device=torch.device("cpu"), job_steps=steps))
    work.model.train()
    batches = shuffled_batches(work.data, settings["batch_size"], seed)
    is_half = settings["precision"] == "bf16-mixed"
    # On a CPU without bf16, oneDNN's LSTM raises where torch's own works.
    use_onednn = not is_half or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for step in range(1, steps + 1):
        for group in work.optimizer.param_groups:
            group["lr"] = settings["lr"] * min(1, step / max(1, settings["warmup_steps"]))
        with (
            torch.autocast("cpu", torch.bfloat16, enabled=is_half),
            torch.backends.mkldnn.flags(enabled=use_onednn, allow_tf32=None),
        ):
            loss = work.loss(work.model, next(batches))
        yield loss.item()
        if not math.isfinite(loss.item()):
            break
        work.optimizer.zero_grad()
        loss.backward()
        work.optimizer.step()
