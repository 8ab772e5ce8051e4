"""Our sampler and pruner in a plain Optuna study, scored as the sweeps are."""

import math

import optuna
from plain_loop import losses_of
from problems import Problem
from truth import CELL, read

import stabsearch as ss


def study_rows(problem: Problem, seed: int, costs: list[int]) -> list[dict]:
    """The map's error as its cost grows. Like the peers, it is given five decades of rates."""

    def objective(trial: optuna.Trial) -> float:
        settings = {name: trial.suggest_categorical(name, problem.space[name]) for name in CELL}
        settings["lr"] = trial.suggest_float("lr", **problem.space["lr"], log=True)
        losses = losses_of(
            problem.build, settings, 10**6 * (seed + 1) + trial.number, problem.steps
        )
        for step, loss in enumerate(losses):
            trial.report(loss, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=ss.StabilitySampler(seed=seed), pruner=ss.DivergencePruner()
    )
    limits, rows = read(problem)[1], []
    for cost in costs:
        while sum(len(t.intermediate_values) for t in study.trials) <= cost * problem.steps:
            study.optimize(objective, n_trials=1)
        paid = optuna.create_study()
        paid.add_trials(study.trials[:-1])  # the last one went over
        region = ss.from_study(paid).region.set_index(CELL).dropna(subset="lr_limit")
        truth = [2 ** limits[cell] for cell in region.index]
        row = {"workload": problem.name, "seed": seed, "cost": cost, "intervals": len(region)}
        row["error"] = (region.lr_limit / truth).map(math.log2).abs().mean()
        row["covered"] = ((region.lr_limit_low <= truth) & (truth <= region.lr_limit_high)).sum()
        row["unsafe"] = (region.lr_safe > truth).sum()
        rows.append(row)
    return rows
