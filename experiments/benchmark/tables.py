"""Print the benchmark's tables and draw its plot, from the rows in results/."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from problems import PROBLEMS

RESULTS = Path(__file__).with_name("results")
PLOT = Path(__file__).parents[2] / "docs" / "benchmark.png"
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"]


def curves(maps: pd.DataFrame) -> pd.DataFrame:
    """The mean error by method and cost, each workload weighing the same."""
    by_workload = maps[maps.method != "Grid"].groupby(["method", "cost", "workload"]).error.mean()
    return by_workload.groupby(["method", "cost"]).mean().unstack()


def cost_for(curve: pd.Series, error: float) -> float:
    """Where a curve first reaches an error, interpolated in log cost; infinite if it never does."""
    curve = curve.dropna().cummin()
    if curve.iloc[-1] > error:
        return np.inf
    return float(np.exp(np.interp(-error, -curve.to_numpy(), np.log(curve.index.to_numpy(float)))))


def draw(table: pd.DataFrame, grid: pd.Series) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="cost, in full trials")
    order = ["stabsearch", *table.index.drop("stabsearch")]
    for method, colour, marker in zip(order, COLOURS, "osv^D", strict=True):
        width = 3 if method == "stabsearch" else 1.2
        axes.plot(table.loc[method].dropna(), marker=marker, color=colour, lw=width, label=method)
    axes.plot(grid.cost, grid.error, "k*", markersize=12, label="Grid")
    axes.set_xticks(table.columns, [f"{cost:g}" for cost in table.columns])
    axes.set_yticks(ticks := [0.15, 0.2, 0.3, 0.5, 1, 2], map(str, ticks))
    axes.minorticks_off()
    axes.set_ylabel("mean error of the limit, in octaves")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    maps, calibration = (pd.read_csv(RESULTS / f"{name}.csv") for name in ("maps", "calibration"))
    table, ours = curves(maps), maps[maps.method == "stabsearch"]
    grid = maps[maps.method == "Grid"].groupby("workload")[["cost", "error"]].mean().mean()
    print(table.round(2), f"\nGrid: error {grid.error:.2f} at cost {grid.cost:.0f}")
    print(f"stabsearch matches it at {cost_for(table.loc['stabsearch'], grid.error):.1f}")
    for error in (0.4, 0.3, 0.25):
        print(f"Cost of {error}:", table.apply(cost_for, axis=1, error=error).round(1).to_dict())
    by_workload = ours.pivot_table("error", "workload", "cost").round(2)
    counts = ours[ours.cost == 20].groupby("workload")[["covered", "intervals"]].sum()
    by_workload["covered at 20"] = (counts.covered / counts.intervals).round(2)
    by_workload["held out"] = [PROBLEMS[name].held_out for name in by_workload.index]
    print(
        by_workload, f"\nAll intervals at 20: {counts.covered.sum() / counts.intervals.sum():.3f}"
    )

    sampled = pd.read_csv(RESULTS / "sampler.csv").query("cost > 5")
    print(
        "The sampler in a plain study:", sampled.pivot_table("error", "workload", "cost").round(2)
    )
    print(sampled.groupby("cost")[["intervals", "covered", "unsafe"]].sum())

    sums = calibration.groupby("family", sort=False).sum()
    sums.loc["all"] = sums.sum()
    shares = {
        "covered": sums.covered / sums.intervals,
        "unsafe": sums.safe_above_limit / sums.safe_rates,
    }
    print(pd.DataFrame(shares | {"error": calibration.groupby("family").error.mean()}).round(3))
    draw(table, grid)


if __name__ == "__main__":
    main()
