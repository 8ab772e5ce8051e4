"""What the instrument adds to a script's step of about 10 ms: python experiments/speed/attached.py

One loop times the whole step and torch's own part of it, under the same noise. In a step that a
probe looks into, torch's part is taken from the step before. What a bare loop has on top of
that part is taken off.
"""

import functools
import gc
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import torch
from guard import STEP_SECONDS, convnet, mlp, transformer

from stabsearch.core.attachment import Steering
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.guard.attached import GuardedJob
from stabsearch.guard.step_judge import _HOOKED
from stabsearch.instrument import patches
from stabsearch.instrument.tap import Tap
from stabsearch.runners.attached.run import Channel
from stabsearch.runners.attached.trial import TrialRun

TRIAL_STEPS, JOB_STEPS, RUNS = 300, 1000, 3
STEERING = Steering(lr_scale=0.5)


class Ended(BaseException):
    pass


class Silent(Channel):
    def stop(self) -> None:
        raise Ended


def in_a_trial() -> Tap:
    settings = Cell(warmup_steps=0, precision="fp32", batch_size=32).at(1e-4)
    spec = TrialSpec(
        settings=settings, seed=0, steps=TRIAL_STEPS, job_steps=JOB_STEPS, kind=Kind.LONGER
    )
    TrialRun(tap := Tap(STEERING), spec, Silent())
    return tap


def in_a_launch() -> Tap:
    tap = Tap(STEERING)
    tap.listener = GuardedJob(tap, Path(tempfile.mkdtemp()), {})
    return tap


own_seconds: list[float] = []


def timed(function: Callable) -> Callable:
    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        began = time.perf_counter()
        returned = function(*args, **kwargs)
        own_seconds[-1] += time.perf_counter() - began
        return returned

    return run


def measure(build: Callable, batch_size: int, steps: int, tap: Tap | None) -> tuple[float, float]:
    """Torch's mean seconds a step, and the share on top. The first step finds the model."""
    for judge in list(_HOOKED):  # an earlier run's model must not be found
        judge.retire()
    patches.activate(tap)
    model, shape = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    inputs, whole = torch.randn(batch_size, *shape), []
    forward = timed(lambda: (optimizer.zero_grad(), model(inputs).square().mean())[1])
    own_seconds.clear()
    with suppress(Ended):
        for _ in range(steps):
            is_probed = bool(
                tap and isinstance(tap.listener, TrialRun) and tap.listener._scope.is_armed
            )
            own_seconds.append(0.0)
            began = time.perf_counter()
            forward().backward()
            optimizer.step()
            whole.append(time.perf_counter() - began)
            if is_probed and len(whole) > 2:
                own_seconds[-1] = own_seconds[-2]
    own = own_seconds[1 : len(whole)]
    return fmean(own), sum(whole[1:]) / sum(own) - 1


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    torch.autograd.backward = timed(torch.autograd.backward)
    torch.optim.AdamW.step = timed(torch.optim.AdamW.step)
    measure(mlp, 8, 5, in_a_launch())
    gc.freeze()  # as the import server does
    for build in (mlp, convnet, transformer):
        for attach, steps in ((in_a_trial, TRIAL_STEPS), (in_a_launch, JOB_STEPS)):
            size, runs = 16, []
            for _ in range(RUNS):
                for _ in range(4):
                    size = max(2, round(size * STEP_SECONDS / measure(build, size, 10, None)[0]))
                bare = measure(build, size, 100, None)[1]
                step, share = measure(build, size, steps, attach())
                runs.append((step, (1 + share) / (1 + bare) - 1))
            step, share = map(median, zip(*runs, strict=True))
            print(
                f"{build.__name__:12} {attach.__name__:12} step {step * 1e3:5.1f} ms  {share:.1%}"
            )


if __name__ == "__main__":
    main()
