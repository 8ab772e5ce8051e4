"""CPU seconds of the Optuna pruner and sampler: python experiments/speed/studies.py"""

import math
import time
from statistics import median

import optuna
from optuna.pruners import BasePruner, NopPruner

import stabsearch as ss


def pruning(pruner: BasePruner, steps: int) -> tuple[float, float]:
    """Return the seconds in `should_prune`, and those in Optuna's own `report`."""
    trial = optuna.create_study(pruner=pruner).ask()
    reporting = judging = 0.0
    for step in range(steps):
        began = time.process_time()
        trial.report(2 / math.sqrt(1 + step), step)
        reported = time.process_time()
        trial.should_prune()
        judging += time.process_time() - reported
        reporting += reported - began
    return judging, reporting


def objective(trial: optuna.Trial) -> float:
    """Gradient descent on a quadratic, with a limit for each of four curvatures."""
    lr = trial.suggest_float("lr", 1e-4, 10, log=True)
    curvature = trial.suggest_categorical("curvature", [2, 4, 8, 16])
    x = 1.0
    for step in range(60):
        loss = curvature * x * x / 2
        trial.report(loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned
        x -= lr * curvature * x
    return loss


def asking(trials: int) -> float:
    """Return the median seconds of a trial that the sampler chooses, after `trials` at random."""
    sampler = optuna.samplers.RandomSampler(0)
    study = optuna.create_study(sampler=sampler, pruner=ss.DivergencePruner())
    study.optimize(objective, n_trials=trials)
    study.sampler = ss.StabilitySampler(seed=0)
    seconds = []
    for _ in range(7):
        began = time.process_time()
        study.optimize(objective, n_trials=1)
        seconds.append(time.process_time() - began)
    return median(seconds)


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for steps in (1_000, 10_000):
        for pruner in (NopPruner(), ss.DivergencePruner()):
            judging, reporting = pruning(pruner, steps)
            times = f"should_prune {judging:6.3f} s  report {reporting:6.3f} s"
            print(f"{type(pruner).__name__:17}{steps:7,} steps   {times}")
    for trials in (100, 1_000):
        print(f"StabilitySampler {trials:7,} trials  an ask {asking(trials):6.3f} s")


if __name__ == "__main__":
    main()
