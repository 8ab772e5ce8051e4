"""Other ways to map the limits, replayed against the recorded trials."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import optuna
from problems import RATES_PER_DECADE, Problem
from replay import Replay
from simulate import as_trial, estimated_limits, mean_error, space_for, within

# A cell, the rate that was run, and the recorded run.
Draw = tuple[tuple, float, tuple]
optuna.logging.set_verbosity(optuna.logging.ERROR)


def random_search(replay: Replay, rng: np.random.Generator) -> Iterator[Draw]:
    problem = replay.problem
    while True:
        cell = problem.cells[rng.integers(len(problem.cells))]
        yield cell, *replay.draw(cell, rng.choice(problem.rates), rng)


def suggest(trial: optuna.Trial, problem: Problem) -> tuple[tuple, float]:
    space = problem.space
    names = ("warmup_steps", "precision", "batch_size")
    cell = tuple(trial.suggest_categorical(name, space[name]) for name in names)
    return cell, trial.suggest_float("lr", **space["lr"], log=True)


def optuna_search(sampler: type[optuna.samplers.BaseSampler]) -> Callable:
    def search(replay: Replay, rng: np.random.Generator) -> Iterator[Draw]:
        study = optuna.create_study(sampler=sampler(seed=int(rng.integers(2**31))))
        worst = 2 * replay.problem.constant_loss
        while True:
            trial = study.ask()
            cell, lr = suggest(trial, replay.problem)
            lr, run = replay.draw(cell, lr, rng)
            # Both samplers would ignore a NaN, so it is told as a bad loss: their best case.
            study.tell(
                trial, min(run.final_loss, worst) if math.isfinite(run.final_loss) else worst
            )
            yield cell, lr, run

    return search


def spend(draws: Iterator[Draw], steps: float) -> list[Draw]:
    taken = []
    for draw in draws:
        steps -= draw[2].steps
        if steps < 0:
            break
        taken.append(draw)
    return taken


def errors_through_model(replay: Replay, draws: list[Draw], costs: list[int]) -> list[float]:
    """The trials are read through stabsearch's own model, and come with their true labels."""
    problem = replay.problem
    space = space_for(problem.space, problem.steps, problem.optimizer)
    cells = {tuple(cell.axes().values()): cell for cell in space.cells}
    trials = [
        as_trial(number, cells[cell].at(lr), run.failed, run.steps, problem.steps)
        for number, (cell, lr, run) in enumerate(draws)
    ]
    steps = [trial.result.steps for trial in trials]
    return [
        mean_error(
            estimated_limits(space, within(trials, steps, cost * problem.steps)), replay.limits
        )
        for cost in costs
    ]


def bisection_errors(replay: Replay, rng: np.random.Generator, costs: list[int]) -> list[float]:
    """One step of bisection for each cell in turn."""
    problem, spent, errors = replay.problem, 0, []
    brackets = {cell: list(np.log2(problem.rates[[0, -1]])) for cell in problem.cells}
    turn = 0
    for cost in costs:
        while spent + problem.steps <= cost * problem.steps:
            cell = problem.cells[turn % len(problem.cells)]
            middle = sum(brackets[cell]) / 2
            _, run = replay.draw(cell, 2**middle, rng)
            brackets[cell][int(run.failed)] = middle
            spent, turn = spent + run.steps, turn + 1
        errors.append(mean_error({c: sum(ends) / 2 for c, ends in brackets.items()}, replay.limits))
    return errors


def grid(replay: Replay, rng: np.random.Generator) -> tuple[float, float]:
    """Three rates a decade in every cell. Gives its cost in full trials, and its error."""
    problem, spent, estimates = replay.problem, 0, {}
    rates = problem.rates[:: RATES_PER_DECADE // 3]
    for cell in problem.cells:
        runs = [replay.draw(cell, lr, rng)[1] for lr in rates]
        spent += sum(run.steps for run in runs)
        survivors = sum(not run.failed for run in runs)
        estimates[cell] = math.log2(rates[0]) + (survivors - 0.5) * math.log2(rates[1] / rates[0])
    return spent / problem.steps, mean_error(estimates, replay.limits)


def peer_rows(problem: Problem, costs: list[int], seeds: int) -> list[dict]:
    replay, rows = Replay(problem), []
    searches = {
        "Random search": (random_search, seeds, costs),
        "Optuna TPE": (optuna_search(optuna.samplers.TPESampler), seeds, costs),
        # Its time grows fast with the number of trials.
        "Optuna GP": (optuna_search(optuna.samplers.GPSampler), 2, [c for c in costs if c <= 80]),
    }
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        found = {
            "Bisection in each cell": zip(costs, bisection_errors(replay, rng, costs), strict=True)
        }
        for name, (search, repeats, reach) in searches.items():
            if seed < repeats:
                draws = spend(search(replay, rng), reach[-1] * problem.steps)
                found[name] = zip(reach, errors_through_model(replay, draws, reach), strict=True)
        for method, pairs in [*found.items(), ("Grid", [grid(replay, rng)])]:
            rows += [
                {
                    "workload": problem.name,
                    "method": method,
                    "seed": seed,
                    "cost": cost,
                    "error": error,
                }
                for cost, error in pairs
            ]
    return rows
