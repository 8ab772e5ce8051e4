"""Print a recorded job as if it were training: replay.py FOLDER --lr LR --steps STEPS

FOLDER is written by `recorded.unpack`. Only the standard library is imported, since every trial
pays for the start. Two things are not as they were recorded:

- Between two rates that both trained, the log of the loss is interpolated. Beside a failure, or
  outside the recorded range, the nearest rate is played.
- Between sparse readings, the training loss is interpolated likewise, so it has no noise. A run
  that broke holds its last finite loss until the reading that showed the break.

A held-out loss is printed only at the steps where one was recorded. Whatever `--steps` is, the
schedule is the whole job's.
"""

import argparse
import json
import math
import signal
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path


def locate(value: float, knots: list[float]) -> tuple[int, float]:
    """The index of the knot below, and the share of the way from it to the next."""
    low = min(max(bisect_left(knots, value) - 1, 0), len(knots) - 2)
    share = (value - knots[low]) / (knots[low + 1] - knots[low])
    return low, min(max(share, 0.0), 1.0)


def between(first: float, second: float, share: float) -> float:
    if not math.isfinite(first + second):
        return second if share == 1 else first
    return first ** (1 - share) * second**share


class Replay:
    def __init__(self, folder: Path, lr: float) -> None:
        self._job = json.loads((folder / "job.json").read_text())
        self._lr = lr
        low, share = locate(math.log(lr), [math.log(rate) for rate in self._job["rates"]])
        if any(self._job["failed"][low : low + 2]):
            share = round(share)
        lower, upper = (json.loads((folder / f"{i}.json").read_text()) for i in (low, low + 1))
        self._train, held_out = (
            [between(a, b, share) for a, b in zip(lower[key], upper[key], strict=True)]
            for key in ("train_loss", "val_loss")
        )
        self.held_out = dict(zip(self._job["val_steps"], held_out, strict=True))
        self.last_step = self._job["steps"][-1]

    def loss(self, step: int) -> float:
        low, share = locate(step, self._job["steps"])
        return between(self._train[low], self._train[low + 1], share)

    def rate(self, step: int) -> float:
        low, share = locate(step, self._job["schedule_steps"])
        first, second = self._job["schedule"][low : low + 2]
        return self._lr * (first + share * (second - first))

    def lines(self, steps: int) -> Iterator[str]:
        for step in range(1, min(steps, self.last_step) + 1):
            yield f"step {step} loss {self.loss(step):.6g} lr {self.rate(step):.6g}"
            if step in self.held_out:
                yield f"step {step} val_loss {self.held_out[step]:.6g}"


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    for line in Replay(arguments.folder, arguments.lr).lines(arguments.steps):
        print(line)
