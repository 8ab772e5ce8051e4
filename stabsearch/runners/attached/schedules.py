"""Read a script's schedule: from the rates that its loop sets, and then from its schedulers."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from stabsearch.core.worker_reports import ScheduleReport
from stabsearch.instrument.discovery import schedulers_of
from stabsearch.instrument.rates import rate_of
from stabsearch.instrument.schedule import MAX_SCHEDULE_STEPS, SHAPE_POINTS, describe_schedule
from stabsearch.instrument.sources import first_line

# A rate that is cut by hand to this share, just after an evaluation, may follow the held-out loss.
SUDDEN_CUT = 0.95


class ScheduleReader:
    def __init__(self, optimizers: dict[int, Optimizer]) -> None:
        """Each optimizer is given by its number."""
        self._optimizers = optimizers
        self.peaks: list[list[float]] = [[] for _ in range(max(optimizers) + 1)]
        self._extremes: list[tuple[float, float]] = []
        self._peak_step = 1
        self._error: Exception | None = None
        # Whether the rest of the schedule depends on what training does.
        self._is_open = False
        self._schedulers = []
        for scheduler in schedulers_of(list(optimizers.values())):
            if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
                vars(scheduler)["step"] = lambda *args, **kwargs: None
            else:
                self._schedulers.append(scheduler)
        self._first_position = self._position
        # Each step at which the schedulers had moved, and how far they had got.
        self._moves: list[tuple[int, int]] = []

    @property
    def steps(self) -> int:
        return len(self._extremes)

    @property
    def steps_since_peak(self) -> int:
        return self.steps - self._peak_step

    @property
    def is_scheduled(self) -> bool:
        """Whether every rate comes from a torch scheduler."""
        given = {float(rate) for each in self._schedulers for rate in each.get_last_lr()}
        groups = (group for each in self._schedulers for group in each.optimizer.param_groups)
        return bool(given) and all(rate_of(group) in given for group in groups)

    @property
    def _position(self) -> int:
        inner = [getattr(each, "_schedulers", [each])[0] for each in self._schedulers]
        pairs = zip(self._schedulers, inner, strict=True)
        return max(
            (getattr(each, "last_epoch", part.last_epoch) for each, part in pairs), default=0
        )

    def see_step(self, *, after_evaluation: bool = False) -> None:
        rates = [[*map(rate_of, each.param_groups)] for each in self._optimizers.values()]
        highest = max(map(max, rates))
        is_cut = self._extremes and highest < SUDDEN_CUT * self._extremes[-1][1]
        self._is_open |= bool(is_cut and after_evaluation and not self._schedulers)
        if self._is_open:
            return
        for number, own in zip(self._optimizers, rates, strict=True):
            peaks = self.peaks[number]
            self.peaks[number] = [*map(max, peaks, own), *own[len(peaks) :]]
        self._extremes.append((min(map(min, rates)), highest))
        if highest > self._extremes[self._peak_step - 1][1]:
            self._peak_step = self.steps
        last = self._moves[-1][1] if self._moves else self._first_position
        if self._schedulers and self._position != last:
            self._moves.append((self.steps, self._position))

    def pace(self, steps_per_epoch: int | None) -> tuple[int, int] | None:
        """The steps between the schedulers' moves, and how far each move takes them."""
        if not self.is_scheduled or self._is_open:
            return None
        if len(self._moves) > 1:
            (earlier, before), (later, after) = self._moves[-2:]
            return later - earlier, after - before
        if self._moves and self._moves[0][0] > 2:
            return self._moves[0][0] - 1, self._moves[0][1] - self._first_position
        return (steps_per_epoch, 1) if steps_per_epoch and self.steps <= steps_per_epoch else None

    def stated_steps(self, pace: tuple[int, int]) -> int | None:
        """The steps that remain, by a scheduler that has a total."""
        total = max(map(_total_of, self._schedulers), default=0)
        steps = (total - self._first_position) * pace[0] // max(1, pace[1])
        return steps if steps >= self.steps else None

    def play(self, job_steps: int, pace: tuple[int, int]) -> None:
        """Step the schedulers to the job's end."""
        gap, times = pace
        due = (self._moves[-1][0] if self._moves else 1) + gap
        warnings.simplefilter("ignore")
        try:
            for step in range(self.steps + 1, min(job_steps, MAX_SCHEDULE_STEPS) + 1):
                if step >= due:
                    due += gap
                    for scheduler in self._schedulers * times:
                        scheduler.step()
                self.see_step()
        except Exception as error:
            self._error = error

    @property
    def warmup_steps(self) -> int:
        if self._peak_step <= 2:
            return 0
        # Code counts its steps from 0 or from 1, and people choose round numbers.
        return self._peak_step - 1 if self._peak_step % 5 == 1 else self._peak_step

    def report(self, job_steps: int | None, tested_steps: int | None) -> ScheduleReport:
        if self._error:
            return ScheduleReport(raises_after=self.steps, error=first_line(self._error))
        extremes = self._extremes[:job_steps]
        if job_steps and len(extremes) == job_steps:
            return describe_schedule(extremes, job_steps, tested_steps or job_steps)
        seen = describe_schedule(extremes, len(extremes) + 1, len(extremes))
        return ScheduleReport(
            negative_after=seen.negative_after, shape=self._guessed_shape(job_steps)
        )

    def _guessed_shape(self, job_steps: int | None) -> list[float]:
        """Continue a decay that has begun, along a line or a cosine.

        The guess moves the best rate, and no limit rests on it.
        """
        rates = np.array([highest for _, highest in self._extremes[self._peak_step - 1 :]])
        if not (job_steps and len(rates) > 2 and rates[0] > rates[len(rates) // 2] > rates[-1]):
            return []
        half, fall = 1 - rates[[len(rates) // 2, -1]] / rates[0]
        steps = np.linspace(0, job_steps, SHAPE_POINTS) - self._peak_step
        done = np.append(steps.clip(0), len(rates) - 1) / (job_steps - self._peak_step)
        # At its start, a cosine falls four times as far in twice the steps.
        curve = 1 - np.cos(np.pi * done) if fall > 3 * half else done
        shape: list[float] = np.round(1 - fall * curve[:-1] / curve[-1], 3).clip(0).tolist()
        return shape


def _total_of(scheduler: Any) -> int:
    """The scheduler's length, or 0 where it states none. A warmup's length is no total."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = _total_of(scheduler._schedulers[-1])
        return last and scheduler._milestones[-1] + last
    if isinstance(scheduler, lr_scheduler.LinearLR):
        return scheduler.total_iters if scheduler.end_factor < scheduler.start_factor else 0
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return scheduler.total_iters
    with suppress(AttributeError, LookupError):  # those of transformers
        return int(scheduler.lr_lambdas[0].keywords["num_training_steps"])
    return int(getattr(scheduler, "total_steps", 0) or getattr(scheduler, "T_max", 0))
