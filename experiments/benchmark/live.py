"""Real stabsearch sweeps, which label their own trials, scored against the ground truth."""

import tempfile
from pathlib import Path

from problems import Problem
from simulate import estimated_limits, intervals, mean_error, within
from truth import read

import stabsearch as ss
from stabsearch.core.trial import Trial
from stabsearch.instrument.head import ablated_count
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import space_of


def cost_of(trial: Trial) -> float:
    """Its steps, and a third of a step for each forward pass after them."""
    result = trial.result
    ablated = 0 if result.input_gain is None else ablated_count(trial.cell.batch_size)
    intact = 2 * len(result.losses_after) or ablated
    return result.steps + (ablated + intact) / 3


def sweep(problem: Problem, seed: int, costs: list[int]) -> list[dict]:
    """The map's error as its cost grows. It is given no range of rates."""
    axes = {name: values for name, values in problem.space.items() if name != "lr"}
    with tempfile.TemporaryDirectory() as folder:
        result = ss.search(
            problem.factory,
            out=folder,
            space=axes,
            trial_steps=problem.steps,
            budget={"steps": costs[-1] * problem.steps},
            confirm=False,
            seed=seed,
            workers=1,
            device="cpu",
        )
        journal = Journal(Path(folder), writable=False)
        space = space_of(journal)
    trials = [trial for trial in journal.trials if trial.spec.kind.is_search]
    limits, rows = read(problem)[1], []
    for cost in costs:
        paid = within(
            trials, list(map(cost_of, trials)), cost * problem.steps - result.cost.preflight_steps
        )
        shown = list(intervals(space, paid, limits))
        rows.append(
            {
                "workload": problem.name,
                "method": "stabsearch",
                "seed": seed,
                "cost": cost,
                "error": mean_error(estimated_limits(space, paid), limits),
                "intervals": len(shown),
                "covered": sum(
                    entry.lr_limit_low <= lr <= entry.lr_limit_high for entry, lr in shown
                ),
            }
        )
    return rows
