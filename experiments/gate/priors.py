"""Fit the priors on the best rate: python experiments/gate/priors.py TABLES PREFIXES

TABLES is the folder of public recordings, and PREFIXES the one that prefixes.py wrote. Each job
gives how far its best rate lies below that of its first steps, at a few lengths. The means are
fitted to all sources. The spreads are those of each source's errors when it is left out of the fit.
It writes stabsearch/stats/priors.json, and prints how each source fares when left out.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import recordings
from scipy.optimize import minimize

from stabsearch.mapping.policy import FORECAST
from stabsearch.stats import priors
from stabsearch.stats.scaling import DRIFT_SD
from stabsearch.stats.shrinkage import shrinkage

# The lengths that a default budget buys, and those on each side: of a long job, and of a short one.
LONG_SHARES, SHORT_SHARES, SHORT_JOB = (0.008, 0.016, 0.04), (0.1, 0.2, 0.3), 3000
# What can be seen of a script from outside.
SCRIPT_TERMS = ["any", "by_training_loss"]
# An effect is held towards zero as if this share of the jobs had shown none.
RIDGE = 0.02
# The error of a best rate that is read from a grid, as a share of its spacing.
GRID_SD = 0.6
# A final training loss is a mean over this share of the job. Every job's momentum is this.
LAST_SHARE, MOMENTUM = 0.05, 0.9


def vertex(log_rates: np.ndarray, losses: np.ndarray) -> float:
    """Of a parabola through the lowest loss and its neighbours. NaN at an end of the grid."""
    losses = np.where(np.isfinite(losses), losses, np.inf)
    lowest = int(losses.argmin())
    if lowest in (0, len(losses) - 1):
        return math.nan
    reach = 1.01 * max(1.0, np.diff(log_rates).max())
    near = (np.abs(log_rates - log_rates[lowest]) <= reach) & np.isfinite(losses)
    curve, slope, _ = np.polyfit(log_rates[near], losses[near], 2) if near.sum() > 2 else (0, 0, 0)
    if curve <= 0:
        return float(log_rates[lowest])
    return float(np.clip(-slope / (2 * curve), log_rates[near][0], log_rates[near][-1]))


def lengths_of(job_steps: int, warmup: int) -> list[int]:
    shares = SHORT_SHARES if job_steps <= SHORT_JOB else LONG_SHARES
    return [steps for share in shares if (steps := round(share * job_steps)) > warmup]


def row(steps: int, job_steps: int, warmup: int, traits: priors.Traits) -> dict:
    run, job = (priors.length_at_peak(each, warmup) for each in (steps, job_steps))
    return {"doublings": math.log2(job / run), "passes": 0.0, **traits.terms()}


def recorded_rows(folder: Path) -> Iterator[dict]:
    """A job with both curves is taken twice: to end at its lowest training, or held-out, loss."""
    for job in recordings.load(folder):
        log_rates, has_held_out = np.log2(job.rates), bool(job.val_steps.size)
        truths = {not has_held_out: math.log2(job.best_rate)}
        if has_held_out:
            last = job.steps > (1 - LAST_SHARE) * job.steps[-1]
            truths[True] = vertex(log_rates, job.train_loss[:, last].mean(1))
        is_sgd = job.optimizer.startswith("sgd")
        momentum = MOMENTUM if job.optimizer.startswith("sgd-m") else 0.0
        pull = shrinkage(
            job.weight_decay, momentum, is_adaptive_penalty=job.source == "deepobs" and not is_sgd
        )
        for steps in lengths_of(job.job_steps, job.warmup) if job.best_is_bracketed else ():
            steps = max(steps, job.steps[3])
            window = (job.steps <= steps) & (job.steps > (1 - FORECAST.window) * steps)
            best = vertex(log_rates, job.train_loss[:, window].mean(1)) if window.any() else np.nan
            now, last = job.share_of_peak(np.array([steps, job.job_steps]))
            for by_training_loss, truth in truths.items():
                traits = priors.Traits(
                    by_training_loss=by_training_loss,
                    sgd=is_sgd,
                    normalised=job.norm != "none",
                    time_constants=pull * 2**best * job.job_steps,
                )
                yield row(steps, job.job_steps, job.warmup, traits) | {
                    "source": job.source,
                    "job": job.name,
                    "spacing": np.median(np.diff(log_rates)),
                    "decay": now - last,
                    "fall": best - truth,
                }


def live_rows(folder: Path) -> Iterator[dict]:
    decays = {
        "constant": lambda done: 1.0,
        "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
        "linear": lambda done: 1 - done,
    }
    for path in sorted(folder.glob("*.npz")):
        job, note = (table := np.load(path)), json.loads(str(table["note"]))
        job_steps, warmup, log_rates = (
            int(job["job_steps"]),
            int(job["warmup"]),
            np.log2(job["rates"]),
        )
        is_sgd = note["optimizer"] == "SGD"
        pull = shrinkage(note["weight_decay"], MOMENTUM * is_sgd, is_adaptive_penalty=False)
        truth = vertex(np.log2(job["truth_rates"]), job["truth_loss"])
        for steps in lengths_of(job_steps, warmup):
            passes = note["passes"] * steps / job_steps
            if passes > 1:
                losses = job["val_loss"][..., np.abs(job["val_steps"] - steps).argmin()]
            else:
                losses = job["train_loss"][..., round((1 - FORECAST.window) * steps) : steps].mean(
                    2
                )
            best = np.nanmean([vertex(log_rates, each) for each in losses])
            traits = priors.Traits(
                by_training_loss=False,
                sgd=is_sgd,
                normalised=note["norm"] != "none",
                time_constants=pull * 2**best * job_steps,
            )
            decay = decays[note["schedule"]]
            yield row(steps, job_steps, warmup, traits) | {
                "source": "fine-tunes" if note["pretrained"] else "long jobs",
                "job": path.stem,
                "spacing": np.median(np.diff(log_rates)),
                "decay": decay(steps / job_steps) - decay(1.0),
                "passes": note["pretrained"] * priors.unseen_passes(note["passes"], passes),
                "fall": best - truth,
            }


def design(rows: pd.DataFrame, terms: list[str]) -> pd.DataFrame:
    """The fall is a slope for each term, less the schedule's lift, plus that of overfitting."""
    columns = rows[terms].mul(rows.doublings, axis=0)
    if terms != SCRIPT_TERMS:
        columns = columns.assign(decay=-rows.decay, passes=rows.passes)
    return columns


def weights_of(rows: pd.DataFrame) -> np.ndarray:
    """Each source counts alike, however many jobs it has."""
    weights = 1 / rows.groupby("source").fall.transform("size")
    return (weights / weights.sum()).to_numpy()


def fit_means(rows: pd.DataFrame, terms: list[str]) -> pd.Series:
    columns, weights = design(rows, terms), weights_of(rows)
    x = columns.to_numpy()
    # The ridge is on the scale of the slope for any job, which it leaves alone.
    scales = np.where(columns.columns.isin(terms), weights @ rows.doublings**2, 1.0)
    ridge = RIDGE * np.diag(scales * (columns.columns != "any"))
    effects = np.linalg.solve(x.T * weights @ x + ridge, x.T * weights @ rows.fall.to_numpy())
    return pd.Series(effects, columns.columns)


def errors_when_left_out(rows: pd.DataFrame, terms: list[str]) -> pd.Series:
    errors = [
        own.fall - design(own, terms) @ fit_means(rows.drop(own.index), terms)
        for _, own in rows.groupby("source")
    ]
    return pd.concat(errors).sort_index()


def spread(rows: pd.DataFrame, fall_sd: float, lift_sd: float) -> pd.Series:
    variance = (fall_sd * rows.doublings) ** 2 + (lift_sd * rows.decay) ** 2
    return np.sqrt(variance + DRIFT_SD**2 * rows.doublings + (GRID_SD * rows.spacing) ** 2)


def fit(rows: pd.DataFrame, terms: list[str]) -> priors.Law:
    means, errors = fit_means(rows, terms), errors_when_left_out(rows, terms)
    sees_schedule = "decay" in means

    def misfit(sds: np.ndarray) -> float:
        sd = spread(rows, sds[0], sds[1] * sees_schedule)
        return weights_of(rows) @ ((errors / sd) ** 2 / 2 + np.log(sd))

    fall_sd, lift_sd = np.abs(minimize(misfit, [0.2, 0.5], method="Nelder-Mead").x)
    lift_sd *= sees_schedule
    scores = rows.assign(
        error=errors.abs(), lean=errors, holds=errors.abs() < 1.645 * spread(rows, fall_sd, lift_sd)
    )
    print(scores.groupby("source")[["error", "lean", "holds"]].mean().round(2), end="\n\n")
    return priors.Law(
        falls=means[terms].round(3).to_dict(),
        fall_sd=round(fall_sd, 3),
        decay_lift=round(means.get("decay", 0.0), 3),
        decay_lift_sd=round(lift_sd, 3),
        overfitting_fall=round(means.get("passes", 0.0), 3),
    )


def main(tables: Path, prefixes: Path) -> None:
    rows = pd.DataFrame([*recorded_rows(tables), *live_rows(prefixes)]).dropna(ignore_index=True)
    terms = list(priors.Traits(by_training_loss=False).terms())
    print(rows.groupby("source").job.nunique(), "With the job's traits", sep="\n\n")
    seen = fit(rows, terms)
    print("Without them")
    fitted = priors.Priors(seen=seen, unseen=fit(rows, SCRIPT_TERMS))
    priors.FILE.write_text(fitted.model_dump_json(indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
