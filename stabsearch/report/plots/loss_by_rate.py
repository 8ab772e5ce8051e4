"""The loss at the end of each run against its learning rate, over the zones that they show."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.judging.policy import JUDGING
from stabsearch.mapping.policy import FORECAST
from stabsearch.report.plots.chart import (
    Band,
    Chart,
    Item,
    Line,
    Mark,
    Plot,
    ratio_scale,
    value_scale,
)
from stabsearch.report.plots.trials import is_in, launched, mark_of
from stabsearch.report.wording import entry_in_focus, focus_of, subject

MAX_SERIES, MAX_MARKS = 4, 300
# With fewer rates than this in the answer's own cell, the other cells' runs are shown too.
FEW_RATES = 3


def loss_by_rate_plot(summary: Summary) -> Plot | None:
    forecast, ran = summary.forecast, [trial for trial in summary.trials if trial.is_evidence]
    focus = forecast.cell if forecast else focus_of(summary)
    cell = {name: value for name, value in focus.items() if name != "lr"}
    own = [trial for trial in ran if cell and is_in(_at_the_target(summary, trial), cell)]
    is_own = len({trial.lr for trial in own}) >= FEW_RATES
    held_out = bool(forecast and forecast.judged_by == "held_out")
    losses = {
        trial.number: trial.held_out_loss if held_out else trial.final_loss
        for trial in (own if is_own else ran)
    }
    series = _series(summary, [t for t in ran if t.number in losses], losses)
    trials = [trial for group in series.values() for trial in group][-MAX_MARKS:]
    if all(losses[trial.number] is None for trial in trials):
        return None
    zones, source = _zones(summary, trials)
    marked = list(launched(summary))
    rates = [*(trial.lr for trial in trials), *(each[2]["lr"] for each in marked)]
    x = ratio_scale(
        "learning rate", [*rates, *(lr for z in zones for lr in (z.left, z.right) if lr)]
    )
    y = value_scale(f"{'held-out' if held_out else 'training'} loss", _in_view(trials, losses))
    items: list[Item] = [*zones]
    drawn = {trial.number for trial in trials}
    for number, (name, group) in enumerate(series.items()):
        shown = [trial for trial in group if trial.number in drawn]
        if medians := _medians(shown, losses):
            items.append(Line(style="trend", label=name, series=number, points=medians))
        for trial in shown:
            mark = mark_of(summary, trial, trial.lr, losses[trial.number])
            items.append(replace(mark, series=number, label="") if mark.style == "stable" else mark)
    for style, label, settings in marked:
        lr = settings["lr"]
        name = f"{label}, lr {format_rate(lr)}"
        items.append(Line(style=f"pointer {style}", label=name, points=[(lr, y.low), (lr, y.high)]))
    where = subject(summary, cell) if is_own else "All the cells"
    caption = f"Each mark is the loss at the end of one run, and a line joins the medians. {source}"
    if len(trials) < len(losses):
        where += f": {len(trials)} of {len(losses):,} runs"
        caption += " Runs of other lengths are left out."
    key = Mark(x=0, y=0, style="stable plain", label="stable")
    return Plot("rates", [Chart(where, x, y, items)], caption, [key])


def _at_the_target(summary: Summary, trial: TrialRow) -> TrialRow:
    if not (summary.forecast and (scale := summary.forecast.scale)):
        return trial
    return trial.model_copy(update={"params": trial.params | {scale.param: scale.target}})


def _series(
    summary: Summary, trials: Sequence[TrialRow], losses: dict[int, float | None]
) -> dict[str, list[TrialRow]]:
    """Runs of one length and size. Of many, those with the most rates, and the longest of each."""
    scale, groups = (
        summary.forecast and summary.forecast.scale,
        defaultdict[Any, list[TrialRow]](list),
    )
    for trial in trials:
        if trial.failed or losses[trial.number] is not None:
            size = trial.params[scale.param] if scale else 0
            groups[size, trial.planned_steps, trial.miniature].append(trial)
    rates = {key: len({trial.lr for trial in group}) for key, group in groups.items()}
    kept = sorted(groups, key=lambda key: (min(rates[key], FEW_RATES), key[1]))
    if scale:
        kept = list({key[0]: key for key in kept}.values())
    return {
        (f"{scale.param} {size:,.10g}, " if scale else "")
        + f"{'miniatures' if miniature else 'runs'} of {steps:,} steps": groups[
            size, steps, miniature
        ]
        for size, steps, miniature in sorted(kept[-MAX_SERIES:])
    }


def _medians(
    trials: Sequence[TrialRow], losses: dict[int, float | None]
) -> list[tuple[float, float]]:
    by_rate = defaultdict(list)
    for trial in trials:
        if not trial.failed and (loss := losses[trial.number]) is not None:
            by_rate[trial.lr].append(loss)
    return [(lr, median(by_rate[lr])) for lr in sorted(by_rate)]


def _in_view(trials: Sequence[TrialRow], losses: dict[int, float | None]) -> list[float]:
    """The survivors' losses, and those of dead runs that are not far above them."""
    known = [(loss, t.failed) for t in trials if (loss := losses[t.number]) is not None]
    sound = [loss for loss, failed in known if not failed] or [loss for loss, _ in known]
    starts = [trial.first_loss for trial in trials if trial.first_loss is not None]
    top = max([*sound, median(starts or [0.0])])
    return [loss for loss, _ in known if loss <= top + (top - min(sound)) / 2]


def _zones(summary: Summary, trials: Sequence[TrialRow]) -> tuple[list[Band], str]:
    """With the sentences that say whose they are."""
    forecast, entry = summary.forecast, entry_in_focus(summary)
    horizon = summary.shown_horizon
    limit = forecast.lr_limit if forecast else entry.lr_limit if entry else None
    safe = horizon.lr_safe_job if horizon and limit else entry.lr_safe if entry else None
    best = forecast.lr_best if forecast else None
    good = [best / FORECAST.plateau, best * FORECAST.plateau] if best else []
    worse = [trial.lr for trial in trials if trial.degraded]
    name, source = "degraded zone", "The zones are what these runs showed."
    if good and not (entry and entry.lr_good_low):
        # Short runs' own zones lie higher than the job's.
        degraded, name = good[1] if limit or worse else None, "likely degraded"
        source = (
            f"The zones are forecast for the job, the good one within {FORECAST.plateau:g}x of its "
            "best rate. Shorter or smaller runs often do best at higher rates."
        )
    else:
        good += filter(None, [entry.lr_good_low, entry.lr_good_high] if entry else [])
        good = good or _near_the_best(summary, trials)
        worse = [entry.lr_degraded] if entry and entry.lr_degraded else worse
        degraded = min((lr for lr in worse if lr > min(good, default=0.0)), default=None)
        source += " The failing one starts at the job's forecast limit." * bool(forecast and limit)
    bands, top = (
        [],
        min(filter(None, [max(good, default=None), degraded, safe, limit]), default=0.0),
    )
    if good and min(good) < top:
        bands.append(
            Band(style="good", label="good" + " and safe" * bool(safe), left=min(good), right=top)
        )
    if degraded and 1.05 * degraded < (limit or math.inf):
        bands.append(Band(style="degraded", label=name, left=degraded, right=limit))
    if limit:
        bands.append(Band(style="fails", label="failing: over half fail", left=limit))
    return bands, source * bool(bands)


def _near_the_best(summary: Summary, trials: Sequence[TrialRow]) -> list[float]:
    """The rates of the runs that got nearly as far as any."""
    ends = [
        (trial.final_loss, trial.first_loss, trial.lr)
        for trial in trials
        if summary.progress_judged and trial.outcome is Outcome.STABLE
        if trial.final_loss is not None and trial.first_loss is not None
    ]
    if not ends:
        return []
    best, first, _ = min(ends)
    return [lr for final, _, lr in ends if final <= best + JUDGING.degraded_share * (first - best)]
