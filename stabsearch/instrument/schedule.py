"""Describe a schedule from the rates that it gives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stabsearch.core.worker_reports import ScheduleReport

# A scheduler takes some microseconds a step.
MAX_SCHEDULE_STEPS = 2_000_000
# Below this share of its peak, a learning rate is spent.
SPENT_RATE = 9e-4
SHAPE_POINTS = 21
WARM_SHARE = 0.99


def describe_schedule(
    extremes: Sequence[tuple[float, float]], job_steps: int, tested_steps: int
) -> ScheduleReport:
    """`extremes` has each step's lowest and highest rate. Runs will reach `tested_steps`."""
    lowest, highest = np.array(extremes).T
    peak = float(np.nanmax(highest))
    if (negative := np.flatnonzero(~(lowest >= -1e-9 * peak))).size:
        return ScheduleReport(negative_after=_last(lowest[: negative[0]] > 0))
    tested = max(float(highest[:tested_steps].max()), 1e-12 * peak)
    rise = peak / tested if tested else 1.0
    warm = int(np.argmax(highest >= WARM_SHARE * peak))
    marks = np.maximum(np.linspace(0, len(highest) - 1, SHAPE_POINTS).astype(int), warm)
    report = ScheduleReport(
        shape=np.round(highest[marks] / peak, 3).tolist() if peak else [1.0],
        peak_step=int(highest.argmax()) + 1,
        untested_rise=rise,
        warm_step=warm + 1,
        peak_rate=peak,
        # Risk rises steeply with the rate, so a step counts by a high power of its own.
        peak_share=float(np.mean((highest[warm:] / peak) ** 4)) if peak else 1.0,
    )
    if len(extremes) < job_steps:
        return report
    return replace(
        report,
        spent_after=_last(highest > SPENT_RATE * peak),
        level_after=_last(highest != highest[-1]),
        floor=float(highest[-1]) / peak if peak else 0.0,
    )


def _last(holds: np.ndarray) -> int:
    """The last step at which it holds, counted from 1; or 0."""
    return int(np.flatnonzero(holds).max(initial=-1)) + 1
