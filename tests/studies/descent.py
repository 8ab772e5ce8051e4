"""Gradient descent on a quadratic, whose limit is exactly 2 / curvature."""

import math

import optuna

import stabsearch as ss

optuna.logging.set_verbosity(optuna.logging.ERROR)


def losses(lr, curvature=8.0, steps=60):
    x = 1.0
    for _ in range(steps):
        yield curvature * x * x / 2
        x -= lr * curvature * x


def run(trial, values):
    for step, loss in enumerate(values):
        trial.report(loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def objective(trial):
    return run(trial, losses(trial.suggest_float("lr", 1e-4, 10, log=True)))


def our_study(pruner=None, seed=0, **options):
    parts = {"sampler": ss.StabilitySampler(seed=seed), "pruner": ss.DivergencePruner(pruner)}
    return optuna.create_study(**parts, **options)


def miss(result, limit=0.25):
    """In octaves."""
    return abs(math.log2(result.region.lr_limit.item() / limit))
