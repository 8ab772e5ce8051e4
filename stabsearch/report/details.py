"""What a report says below its opening, and the terminal with --verbose: every fix and figure."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import BaselineVerdict, Fix, Summary, Tally
from stabsearch.core.words import counted
from stabsearch.report.answer import Answer
from stabsearch.report.focus import launch_of
from stabsearch.report.forecast import forecast_lines
from stabsearch.report.launch import launch_text
from stabsearch.report.next_step import filled_command
from stabsearch.report.wording import axis_words, capitalised, change_words, subject

# A count of runs that bounds the risk no better than this proves too little to state.
USEFUL_BOUND = 1 / 3


def by_hand(summary: Summary) -> Answer | None:
    """The settings to launch, as the user's own framework or script takes them."""
    launch = launch_of(summary)
    style = summary.launch_style
    if not launch or summary.command == "rescue" or filled_command(summary):
        return None
    parts = [launch_text(style, launch.settings)] if style else []
    if launch.fix and "cures" in launch.fix.change:
        parts.append(launch.fix.code)
    return Answer("To launch it yourself", "", "plain", code="\n".join(parts)) if parts else None


def changes(summary: Summary) -> list[Answer]:
    """Every change to the user's config that was tried."""
    verdict = summary.baseline
    if not verdict:
        return []
    if summary.command == "rescue":
        found = [_cure(verdict, fix, rank) for rank, fix in enumerate(verdict.fixes, 1)]
    else:
        found = [_fix(summary, verdict, fix) for fix in verdict.fixes]
    lines = [
        f"It is not enough to {change_words(fix.change, verdict.settings)}: {fix.shortfall}."
        for fix in verdict.partial_fixes
    ]
    if verdict.no_fix:
        lines.append(f"No change to one of these alone is a cure: {_axes(verdict.no_fix)}.")
    if verdict.untried:
        lines.append(f"The budget ended before a fix was found for: {_axes(verdict.untried)}.")
    return [*found, Answer("Other changes", "", "plain", lines)] if lines else found


def _axes(axes: list[str]) -> str:
    return ", ".join(map(axis_words, axes))


def _fix(summary: Summary, verdict: BaselineVerdict, fix: Fix) -> Answer:
    line = _passed(fix)
    if fix.retried:
        line += f" It cured {counted(fix.retried, 'seed')} that had failed."
    title = f"Fix: {change_words(fix.change, verdict.settings)}"
    code = fix.code if "cures" in fix.change else None
    return Answer(title, subject(summary, verdict.with_fix(fix).to_dict()), "good", [line], code)


def _cure(verdict: BaselineVerdict, fix: Fix, rank: int) -> Answer:
    reached = f"{'held-out' if fix.held_out else 'training'} loss of {fix.loss:.3g}"
    if fix.by_reward:
        reached = f"reward of {-(fix.loss or 0.0):.3g}"
    line = f"It held for {fix.steps:,} steps. Past the break it reached a {reached}."
    change = capitalised(change_words(fix.change, verdict.settings))
    return Answer(f"Cure {rank}", change, "good", [line], fix.code)


def evidence(summary: Summary) -> list[Answer]:
    """The counts, the forecast's intervals, and the settings that were turned down."""
    found = []
    if summary.recommended and summary.confirmation:
        lines = [_passed(summary.confirmation)]
        found.append(Answer("Counted", subject(summary, summary.recommended), "plain", lines))
    verdict = summary.baseline
    if verdict and summary.command != "rescue" and (lines := _about_own_config(summary, verdict)):
        found.append(Answer("Your config", subject(summary, verdict.settings), "plain", lines))
    if summary.forecast:
        cell = subject(summary, summary.forecast.cell)
        found.append(
            Answer("Forecast for the job", cell, "plain", forecast_lines(summary.forecast))
        )
    own = verdict.settings if verdict else None
    lines = [
        f"{subject(summary, attempt.settings)}: {attempt.reason}."
        for attempt in summary.attempts
        if not attempt.passed and attempt.settings != own
    ]
    if lines:
        found.append(Answer("Turned down", "", "plain", lines))
    if summary.command == "run" and summary.to_launch_or_fix and not summary.recommended:
        found.append(Answer("No recommendation", "", "plain", [summary.reason]))
    return found


def _about_own_config(summary: Summary, verdict: BaselineVerdict) -> list[str]:
    lines = []
    if verdict.runs and not verdict.failures and verdict.settings != summary.recommended:
        lines.append(_passed(verdict))
    if better := verdict.better:
        measure, sign = ("reward", -1) if better.by_reward else ("loss", 1)
        if better.held_out:
            measure = f"held-out {measure}"
        lines.append(
            f"After {better.steps:,} steps its {measure} is {sign * better.own_loss:.3g}, where lr "
            f"{format_rate(better.lr)} reaches {sign * better.loss:.3g}."
        )
    if verdict.horizon and (limit := verdict.horizon.lr_limit_job):
        lines.append(
            f"With its other settings, half of jobs would break at lr {format_rate(limit)}."
        )
    return lines


def _passed(runs: Tally) -> str:
    line = f"It passed {counted(runs.runs, 'run')} of {runs.steps:,} steps."
    if runs.repeats:
        return (
            f"{line} Its repeats came out identical, so they count as one run: let the trial's "
            "seed ({seed}, or trial.seed) decide, to test others."
        )
    if runs.risk_upper_95 <= USEFUL_BOUND:
        bound = f"{runs.risk_upper_95:.0%}"
        return f"{line} By that count alone, under {bound} of such runs fail, at 95% confidence."
    return line


def trials_line(summary: Summary) -> str:
    counts = ", ".join(f"{number} {name}" for name, number in summary.outcomes.items())
    if degraded := sum(trial.degraded for trial in summary.trials):
        counts = counts.replace(" stable", f" stable of which {degraded} degraded")
    cost = summary.cost
    return f"Trials: {cost.trials} ({counts or 'none ended'}), and {cost.steps:,} steps in all."
