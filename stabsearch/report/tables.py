"""The report's tables."""

from dataclasses import dataclass

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import RegionEntry, Summary
from stabsearch.report.plots.chart import format_number
from stabsearch.report.plots.panels import panels_of
from stabsearch.report.wording import INFERRED_MARK, outcome_of, safe_rate, subject

MAX_SAFE_ROWS, MAX_TRIAL_ROWS = 12, 500


@dataclass(frozen=True)
class Table:
    heads: list[str]
    rows: list[list[str]]
    caption: str = ""
    # A long table is folded away, under these words.
    fold: str = ""
    # Whether each row is a trial, which its first cell numbers.
    of_trials: bool = False


def safe_rates(summary: Summary) -> Table | None:
    """The small sizes' safe rates are of no use for a launch."""
    has_sizes = summary.forecast and summary.forecast.scale
    if summary.command != "run" or not summary.trials or has_sizes:
        return None
    panels, hidden = panels_of(summary, MAX_SAFE_ROWS)
    first, *others = (f"{entry.warmup_steps}" for entry in panels[0].entries)
    if len({tuple(entry.warmup_steps for entry in panel.entries) for panel in panels}) > 1:
        first, *others = (f"no. {n}" for n in range(1, len(others) + 2))  # percentages of the job
    where = "in a trial" if summary.source == "study" else "for the job, modelled"
    notes = [f"And {hidden:,} more rows in report.json."] if hidden else []
    if any(entry.lr_safe and entry.reason for panel in panels for entry in panel.entries):
        notes.append(f"A rate with {INFERRED_MARK} is inferred: its cell had no run.")
    return Table(
        [
            f"Highest safe lr {where}",
            "lr" if "warmup_steps" in summary.unswept else f"warmup {first}",
            *others,
        ],
        [[p.title, *(safe_rate(entry) for entry in p.entries)] for p in panels],
        caption=" ".join(notes),
    )


def region(summary: Summary) -> Table:
    rows = [
        {"Cell": panel.title}
        | ({} if "warmup_steps" in summary.unswept else {"Warmup": f"{entry.warmup_steps:,}"})
        | _figures(entry)
        for panel in panels_of(summary)[0]
        for entry in panel.entries
    ]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    return Table(heads, [[row[head] for head in heads] for row in rows], fold="The map as a table")


def _figures(entry: RegionEntry) -> dict[str, str]:
    return {
        "Steps": f"{entry.steps:,}",
        "Learns well": _rates(entry.lr_good_low, entry.lr_good_high)
        + " (inferred)" * bool(entry.band_inferred and entry.lr_good_low),
        "Degraded from": _rates(entry.lr_degraded),
        "Safe": _rates(entry.lr_safe),
        "Limit": _rates(entry.lr_limit),
        "90% interval": _rates(entry.lr_limit_low, entry.lr_limit_high),
        "Safe for the job": _rates(entry.lr_safe_job)
        + " (extrapolated)" * bool(entry.job_extrapolated),
        "Failed": f"{entry.failures} of {entry.trials}",
        "Remark": entry.reason or "",
    }


def horizon(summary: Summary) -> Table | None:
    found = summary.shown_horizon
    if not (found and found.lr_limit):
        return None
    rows = [[f"{found.trial_steps:,}", _rates(found.lr_limit), "a trial"]]
    if found.tested_steps > found.trial_steps:
        rows.append([f"{found.tested_steps:,}", _rates(found.lr_limit_tested), "the longest run"])
    if found.extrapolated:
        rows.append(
            [f"{summary.job_steps:,}", _rates(found.lr_limit_job), "the job: extrapolated, not run"]
        )
    caption = f"For {subject(summary, found.cell)}, from {found.long_runs} longer runs."
    return Table(["Steps", "Limit", "The length of"], rows, caption)


def attempts(summary: Summary) -> Table | None:
    rows = [
        [
            subject(summary, each.settings),
            f"{each.steps:,}",
            f"{each.failures} of {each.runs}",
            "passed" if each.passed else each.reason,
        ]
        for each in summary.attempts
    ]
    return Table(["Settings", "Steps", "Failed", "Result"], rows) if rows else None


def trials(summary: Summary) -> Table:
    rows = [
        [
            f"{trial.number}",
            trial.kind + ", miniature" * trial.miniature,
            subject(summary, trial.settings),
            outcome_of(trial),
            f"{trial.steps:,}",
            *(
                "" if x is None else format_number(x)
                for x in (trial.final_loss, trial.held_out_loss)
            ),
            trial.detail,
        ]
        for trial in summary.trials[:MAX_TRIAL_ROWS]
    ]
    heads = [
        "Trial",
        "Kind",
        "Settings",
        "Outcome",
        "Steps",
        "Final loss",
        "Held-out loss",
        "Detail",
    ]
    cut = f" (the first {MAX_TRIAL_ROWS}; trials.csv has all)" * (len(summary.trials) > len(rows))
    return Table(heads, rows, fold=f"Every trial{cut}", of_trials=True)


def _rates(*rates: float | None) -> str:
    return " to ".join(format_rate(lr) for lr in rates if lr)
