"""The report's tables."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import RegionEntry, Summary
from stabsearch.report.answer import Table
from stabsearch.report.focus import rates_for_job
from stabsearch.report.plots.chart import format_number
from stabsearch.report.plots.panels import panels_of
from stabsearch.report.wording import outcome_of, subject

MAX_SAFE_ROWS, MAX_TRIAL_ROWS = 12, 500
INFERRED_MARK = "?"
INFERRED_NOTE = f"A rate with {INFERRED_MARK} is inferred from the settings around it."
_STATES = {"mapped": "unproven", "no_rate_works": "none", "none_failed": "no failure"}


def safe_rate(summary: Summary, entry: RegionEntry) -> str:
    """A cell's highest safe rate, marked if it had no run; or a word for why it has none."""
    safe, _ = rates_for_job(summary, entry.cell)
    if not safe:
        return _STATES.get(entry.state, entry.state)
    is_inferred = entry.lr_safe and entry.reason
    return format_rate(safe) + (INFERRED_MARK if is_inferred else "")


def safe_rates(summary: Summary) -> Table | None:
    """The small sizes' safe rates are of no use for a launch."""
    has_sizes = summary.forecast and summary.forecast.scale
    if summary.command != "run" or not summary.trials or has_sizes:
        return None
    panels, hidden = panels_of(summary, MAX_SAFE_ROWS)
    first, *others = (f"{entry.warmup_steps}" for entry in panels[0].entries)
    if len({tuple(entry.warmup_steps for entry in panel.entries) for panel in panels}) > 1:
        first, *others = (f"no. {n}" for n in range(1, len(others) + 2))  # percentages of the job
    where = "in a trial" if summary.source == "study" else "for the job"
    notes = [f"And {hidden:,} more rows in report.json."] if hidden else []
    if any(entry.lr_safe and entry.reason for panel in panels for entry in panel.entries):
        notes.append(INFERRED_NOTE)
    return Table(
        [
            f"Highest safe lr {where}",
            "lr" if "warmup_steps" in summary.unswept else f"warmup {first}",
            *others,
        ],
        [[p.title, *(safe_rate(summary, entry) for entry in p.entries)] for p in panels],
        caption=" ".join(notes),
    )


def region(summary: Summary) -> Table | None:
    if summary.command == "rescue":
        return None
    rows = [
        {"Settings": subject(summary, entry.cell.to_dict())} | _figures(summary, entry)
        for panel in panels_of(summary)[0]
        for entry in panel.entries
    ]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    cells = [[row[head] for head in heads] for row in rows]
    caption = "A limit is the rate at which half of the runs fail."
    return Table(heads, cells, caption, fold="Every combination of settings")


def _figures(summary: Summary, entry: RegionEntry) -> dict[str, str]:
    safe, limit = rates_for_job(summary, entry.cell)
    return {
        "Stay under": _rates(safe),
        "Limit for the job": _rates(limit) if summary.source == "sweep" else "",
        "Steps of a trial": f"{entry.steps:,}",
        "Limit in a trial": _rates(entry.lr_limit),
        "Its 90% interval": _rates(entry.lr_limit_low, entry.lr_limit_high),
        "Failed in a trial's steps": f"{entry.failures} of {entry.trials}",
        "Remark": entry.reason or "",
    }


def trials(summary: Summary) -> Table:
    rows = [
        [
            f"{trial.number}",
            trial.kind,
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
        "Training loss",
        "Held-out loss",
        "Detail",
    ]
    fold = "Every trial"
    if len(summary.trials) > len(rows):
        fold += f" (the first {MAX_TRIAL_ROWS}; trials.csv has all)"
    return Table(heads, rows, fold=fold, of_trials=True)


def _rates(*rates: float | None) -> str:
    return " to ".join(format_rate(lr) for lr in rates if lr)
