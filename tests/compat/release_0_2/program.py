"""A user's program that leans on what release 0.2 added. Run it from a copy of this folder."""

import math

import optuna

import stabsearch as ss

found = ss.search("config.yaml", out="new", seed=1)
forecast = found.forecast
assert found.status == "recommended" and found.cost.share_of_job <= 0.12
assert forecast.lr_best_low < forecast.lr_best < forecast.lr_best_high
assert forecast.lr_limit_low < forecast.lr_limit == found.horizon.lr_limit_job
assert forecast.steps == 10_000 and "weight_decay" in forecast.params
assert ss.compare("sweep", "sweep").passed


def objective(trial):
    lr, x = trial.suggest_float("rate", 1e-3, 100, log=True), 1.0
    for step in range(30):
        x -= lr * x
        trial.report(x * x if abs(x) < 100 else math.nan, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x * x


sampler = ss.StabilitySampler(seed=0, lr="rate")
study = optuna.create_study(sampler=sampler, pruner=ss.DivergencePruner())
study.optimize(objective, n_trials=15)
print("limit:", round(ss.from_study(study, lr="rate").region.lr_limit[0]))
