"""Answer any trial from the recorded ground truth."""

import numpy as np
import pandas as pd
from problems import Problem
from truth import CELL, read


class Replay:
    """Draws a recorded run of the cell at the nearest recorded rate."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        trials, self.limits = read(problem)
        self._runs = {
            cell: {rung: list(runs.itertuples()) for rung, runs in rows.groupby("rung")}
            for cell, rows in trials.groupby(CELL)
        }

    def draw(self, cell: tuple, lr: float, rng: np.random.Generator) -> tuple[float, pd.Series]:
        """The rate that was really run, and the run."""
        rates = self.problem.rates
        rung = min(self._runs[cell], key=lambda rung: abs(np.log(rates[rung] / lr)))
        runs = self._runs[cell][rung]
        return float(rates[rung]), runs[rng.integers(len(runs))]
