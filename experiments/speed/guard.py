"""What ss.Guard adds to a training step of about 10 ms: python experiments/speed/guard.py"""

import math
import time
from collections.abc import Callable
from itertools import product
from statistics import fmean, median

import torch
from torch import nn

import stabsearch as ss

STEP_SECONDS = 0.010
STEPS = 1500


def mlp() -> tuple[nn.Module, tuple[int, ...]]:
    layers = [nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers), (256,)


def convnet() -> tuple[nn.Module, tuple[int, ...]]:
    blocks = [
        nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        for _ in range(4)
    ]
    return nn.Sequential(*blocks), (16, 16, 16)


def transformer() -> tuple[nn.Module, tuple[int, ...]]:
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers), (16, 64)


def measure(
    build: Callable[[], tuple[nn.Module, tuple[int, ...]]], rewind: bool
) -> tuple[float, float]:
    """Mean seconds of the step and of the guard. One loop times both, under the same noise."""
    model, shape = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    hooks: list[float] = []

    def run(batch_size: int, steps: int, guard: Callable[[torch.Tensor], object]) -> list[float]:
        """Each step's seconds. Those of the guard are added to `hooks`."""
        inputs, durations = torch.randn(batch_size, *shape), []
        for _ in range(steps):
            began = time.perf_counter()
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            hooks.append(-time.perf_counter())
            guard(loss)
            hooks.append(time.perf_counter())
            durations.append(time.perf_counter() - began)
        return durations

    def clock(sign: int) -> None:
        """Hooks run in the order that they were added, so two of these enclose the guard's."""
        optimizer.register_step_pre_hook(lambda *_: hooks.append(sign * time.perf_counter()))
        optimizer.register_step_post_hook(lambda *_: hooks.append(sign * time.perf_counter()))

    batch_size = 16
    for _ in range(10):
        batch_size = max(2, round(batch_size * STEP_SECONDS / median(run(batch_size, 15, id))))
    clock(-1)
    guard = ss.Guard(model, optimizer, rewind=rewind)
    clock(1)
    hooks.clear()
    whole = fmean(run(batch_size, STEPS, guard.step))
    guarding = math.fsum(hooks) / STEPS
    return whole - guarding, guarding


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or steps slow down as the loss nears 0
    torch.manual_seed(0)
    for rewind, build in product((False, True), (mlp, convnet, transformer)):
        step, guard = measure(build, rewind)
        times = f"step {step * 1e3:5.1f} ms  guard {guard * 1e6:4.0f} us"
        print(f"{build.__name__:12} rewind={rewind!s:5}  {times}  {guard / step:.2%}")


if __name__ == "__main__":
    main()
