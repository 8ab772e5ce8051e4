"""What ss.Guard adds to a training step of about 10 ms: python experiments/speed/guard.py"""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import nn

import stabsearch as ss

STEP_SECONDS = 0.010
STEPS = 400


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


def measure(build: Callable[[], tuple[nn.Module, tuple[int, ...]]]) -> tuple[float, float]:
    """Median seconds of the step and of the guard. One loop times both, under the same noise."""
    model, shape = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    guard = ss.Guard(model, optimizer)

    def run(batch_size: int, steps: int) -> tuple[float, float]:
        inputs, stepping, guarding = torch.randn(batch_size, *shape), [], []
        for _ in range(steps):
            began = time.perf_counter()
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            stepped = time.perf_counter()
            guard.step(loss)
            guarding.append(time.perf_counter() - stepped)
            stepping.append(stepped - began)
        return median(stepping), median(guarding)

    batch_size = 16
    for _ in range(8):
        batch_size = max(2, round(batch_size * STEP_SECONDS / run(batch_size, 9)[0]))
    return run(batch_size, STEPS)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for build in (mlp, convnet, transformer):
        step, guard = measure(build)
        times = f"step {step * 1e3:5.1f} ms  guard {guard * 1e6:4.0f} us"
        print(f"{build.__name__:12} {times}  {guard / step:.2%}")


if __name__ == "__main__":
    main()
