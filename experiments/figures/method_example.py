"""The worked example of docs/method.md, and its picture.

python experiments/figures/method_example.py
"""

import tempfile
from pathlib import Path

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import stabsearch as ss

ROOT = Path(__file__).parents[2]
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#6b6b6b"
# The search has no need of so low a rate. It is run to show a slow run beside a dead one.
TOO_LOW = 1e-6
JOB_STEPS = 5000


def sweep(folder: str, **config: object) -> tuple[ss.Result, dict[int, list[float]]]:
    """Also gives each trial's losses."""
    factory = f"{ROOT}/stabsearch/cli/starter/workload.py:build"
    result = ss.search(factory, out=folder, job_steps=JOB_STEPS, workers=1, device="cpu", **config)
    file = optuna.storages.journal.JournalFileBackend(f"{folder}/study.log")
    study = optuna.load_study(study_name="stabsearch", storage=optuna.storages.JournalStorage(file))
    records = {trial.number: trial.user_attrs["record"] for trial in study.trials}
    return result, {number: each["result"]["curves"]["loss"] for number, each in records.items()}


def draw_runs(axes: Axes, result: ss.Result) -> None:
    trials, forecast = result.trials, result.forecast
    failed = ~trials.outcome.isin(["stable", "stalled"])
    axes.plot(trials.steps[~failed], trials.lr[~failed], "o", color=BLUE, label="survived")
    axes.plot(trials.steps[failed], trials.lr[failed], "x", color=ORANGE, label="failed")
    marks = [
        ("the job's limit", forecast.lr_limit, "D", ORANGE),
        ("stay under", forecast.lr_safe, "v", GREY),
        ("recommended", result.recommended.lr, "*", "black"),
    ]
    for label, lr, marker, colour in marks:
        axes.plot(JOB_STEPS, lr, marker, color=colour, markersize=9, label=label)
    axes.set(xscale="log", yscale="log", xlabel="steps", ylabel="learning rate")
    axes.set_title("Every run, and the answer for the job")
    axes.set_xticks([100, 300, 1000, JOB_STEPS], ["100", "300", "1,000", f"{JOB_STEPS:,}"])
    axes.set_yticks([0.003, 0.01, 0.03, 0.1, 0.3], ["0.003", "0.01", "0.03", "0.1", "0.3"])
    axes.minorticks_off()
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def main() -> None:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        result, losses = sweep(one, space={"warmup_steps": 0})
        search = result.trials.query("kind == 'search'")
        space = {"warmup_steps": 0, "lr": TOO_LOW}
        one_trial = {"trial_steps": int(search.steps.max()), "budget": {"trials": 1}}
        slow = sweep(other, space=space, confirm=False, **one_trial)[1][0]
    print(result, result.region.T, result.cost, sep="\n")
    print(result.trials[["kind", "lr", "steps", "outcome", "held_out_loss"]].to_string())
    good = search.loc[search.query("outcome == 'stable'").final_loss.idxmin()]
    dead = search.loc[search.query("outcome == 'collapsed'").final_loss.idxmin()]
    figure = Figure(figsize=(10.5, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    curves = [
        (f"stalled: lr {TOO_LOW:g}", slow, GREY),
        (f"collapsed: lr {dead.lr:g}", losses[dead.number], ORANGE),
        (f"stable: lr {good.lr:g}", losses[good.number], BLUE),
    ]
    for label, values, colour in curves:
        left.plot(range(1, len(values) + 1), values, color=colour, lw=1.2, label=label)
    left.set(yscale="log", xlabel="step", ylabel="loss", title="Three finite runs")
    left.set_yticks([0.1, 0.3, 1, 3], ["0.1", "0.3", "1", "3"])
    left.minorticks_off()
    left.legend(frameon=False)
    draw_runs(right, result)
    figure.savefig(ROOT / "docs" / "method.png", dpi=110)


if __name__ == "__main__":
    main()
