"""Score a forecast, and sum up the gate's rows."""

import math

import pandas as pd

COLUMNS = [
    *("job", "seed", "group", "split", "status", "lr", "lost", "failed", "launched", "share"),
    *("ladder_lr", "ladder_lost", "ladder_failed", "outside", "ladder_outside"),
    *("true_best", "lr_best", "lr_best_low", "lr_best_high", "best_lean", "best_holds"),
    *("true_limit", "lr_limit", "lr_limit_low", "lr_limit_high", "limit_lean", "limit_holds"),
    *("lr_safe", "unsafe", "seconds", "reason"),
]
SUMMARY = {
    "sweeps": ("seed", "size"),
    "answered": ("lr", "count"),
    "lost": ("lost", "mean"),
    "worst": ("lost", "max"),
    "failed": ("failed", "sum"),
    "ladder": ("ladder_lost", "mean"),
    "ladder worst": ("ladder_lost", "max"),
    "ladder failed": ("ladder_failed", "sum"),
    "cost": ("share", "mean"),
    "most": ("share", "max"),
    "best lean": ("best_lean", "mean"),
    "best holds": ("best_holds", "mean"),
    "limit lean": ("limit_lean", "mean"),
    "limit holds": ("limit_holds", "mean"),
    "has safe": ("unsafe", "count"),
    "unsafe": ("unsafe", "sum"),
}
LEGEND = """\
lost, worst: percent, over the answered sweeps. ladder: the same, over all sweeps.
failed: how many picks would fail. cost, most: shares of the job. lean: octaves above the truth.
holds: the share of intervals with the truth inside. unsafe: lr_safe above the true limit."""


def forecast_scores(answer: dict, best: float | None, limit: float | None) -> dict:
    """A score is left out where the forecast or the truth is missing."""
    scores = {"true_best": best, "true_limit": limit}
    for name, truth in {"best": best, "limit": limit}.items():
        forecast = answer.get(f"lr_{name}")
        if truth and forecast:
            low = answer[f"lr_{name}_low"] or 0.0
            high = answer[f"lr_{name}_high"] or math.inf
            scores[f"{name}_lean"] = math.log2(forecast / truth)
            scores[f"{name}_holds"] = int(low <= truth <= high)
    if limit and answer.get("lr_safe"):
        scores["unsafe"] = int(answer["lr_safe"] > limit)
    return scores


def table_of(rows: list[dict]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS).fillna(math.nan).infer_objects()


def print_summary(table: pd.DataFrame) -> None:
    columns = dict(SUMMARY)
    if table.launched.notna().any():
        columns["launched"] = ("launched", "mean")
    groups = [["job"], ["group"]]
    if table.split.nunique() > 1:
        groups += [["group", "split"], ["split"]]
    parts = [table.groupby(keys, sort=False).agg(**columns) for keys in groups]
    parts.append(table.assign(all="all").groupby("all").agg(**columns))
    for part in parts:
        text = part.to_string(float_format="{:.2f}".format, na_rep="-", index_names=False)
        print(text, end="\n\n")
    print(LEGEND)
    for row in table[table.lr.isna()].itertuples():
        print(f"Unanswered: {row.job}, seed {row.seed}, {row.status}: {row.reason}")
    for row in table[table.outside == 1].itertuples():
        print(f"Scored at the nearest recorded rate: {row.job}, seed {row.seed}, lr {row.lr:.3g}")
