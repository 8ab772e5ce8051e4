"""The report's first lines: what to launch, what to stay under, and what was not tested.

They name at most four learning rates, and say once how sure we are. The rest is in `details.py`.
"""

from pathlib import Path

from stabsearch.core.settings import Cell, Settings, describe, format_rate
from stabsearch.core.summary import BaselineVerdict, Choice, Summary, Tally, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.core.words import counted
from stabsearch.report.answer import Answer, Opening, Tone
from stabsearch.report.diagnosis import causes_in_brief
from stabsearch.report.focus import (
    Launch,
    best_trial,
    cell_in_focus,
    guess_of,
    is_of_its_cell,
    launch_of,
    rates_for_job,
)
from stabsearch.report.forecast import risk_words
from stabsearch.report.next_step import filled_command, next_step
from stabsearch.report.wording import (
    MEASURES,
    VERDICTS,
    capitalised,
    change_words,
    duration,
    listed,
    percent,
    subject,
)

_TONES: dict[str, Tone] = {"go": "good", "no_go": "bad", "marginal": "unsure"}


def opening_of(summary: Summary, folder: Path | None) -> Opening:
    """`folder` is None where the reader has no command line, as on the service's page."""
    rows = [
        *_answer(summary),
        *(Answer("Warning", "", "warning", [line]) for line in summary.warnings),
        *(_row("Note", line) for line in summary.caveats),
        _compared(summary),
        _tested(summary),
        _row("Not tested", " ".join(summary.not_tested)),
        next_step(summary, folder),
        filled_command(summary),
    ]
    return Opening([row for row in rows if row])


def _answer(summary: Summary) -> list[Answer | None]:
    """A sweep leads with what to launch. A check or a rescue was asked about the user's own job."""
    verdict = summary.baseline
    causes = causes_in_brief(summary)
    if summary.source == "study":
        return [_limit_of_study(summary), _best_of_study(summary)]
    if verdict and summary.command == "rescue":
        return [_break(summary, verdict), *causes, _cure(summary, verdict)]
    own = _own_config(summary, verdict) if verdict else None
    if own and summary.command == "check":
        return [own, *causes, _launch(summary), _stay_under(summary)]
    return [_launch(summary), _stay_under(summary), own, *causes]


def _row(title: str, text: str) -> Answer | None:
    return Answer(title, "", "plain", [text]) if text else None


def _launch(summary: Summary) -> Answer:
    launch = launch_of(summary)
    if not launch:
        return _nothing_to_launch(summary)
    lines = [_why(summary, launch)]
    if summary.own_lr and launch.settings["lr"] != summary.own_lr:
        scale = float(f"{launch.settings['lr'] / summary.own_lr:.3g}")
        lines.append(f"That is {scale:g} times your script's own rate, in every parameter group.")
    if launch.runs:
        lines.append(_how_sure(summary, launch.runs, launch.risk))
    return Answer("Launch with", subject(summary, launch.settings), "good", [*filter(None, lines)])


def _why(summary: Summary, launch: Launch) -> str:
    if launch.fix and summary.baseline:
        change = change_words(launch.fix.change, summary.baseline.settings)
        return f"That is your config with one change: {change}."
    if not launch.runs:
        return "That is this folder's earlier answer, which no run since has refuted."
    if summary.command == "check":
        return "That is your config as it is."
    measure = summary.forecast.judged_by if summary.forecast else None
    if not measure:
        return "No loss told the rates apart, so this one is chosen for stability alone."
    return f"Of the safe rates, we expect this one to end with the best {MEASURES[measure]}."


def _how_sure(summary: Summary, runs: Tally, risk: float | None) -> str:
    passed = f"It passed {counted(runs.runs, 'test run')}."
    if risk is not None:
        breaks = f"this rate breaks {_the_job(summary)}"
        return f"{passed} We put the risk that {breaks} at {risk_words(risk)}."
    cell = cell_in_focus(summary)
    if any(trial.failed and trial.job_cell == cell for trial in summary.trials):
        return passed
    return f"{passed} No rate that we tried broke these settings."


def _the_job(summary: Summary) -> str:
    return "the job" if summary.knows_length else f"a job of {summary.job_steps:,} steps"


def _nothing_to_launch(summary: Summary) -> Answer:
    verdict = summary.baseline if summary.command == "check" else None
    if summary.status == "no_stable_setting":
        return Answer("Do not launch", "No setting is stable", "bad", [summary.reason])
    if guess := guess_of(summary):
        lines = ["No run has confirmed it."] if verdict else [summary.reason]
        return Answer("Not confirmed", f"Best guess: {subject(summary, guess)}", "unsure", lines)
    if verdict and verdict.verdict == "no_go":
        return Answer("Do not launch", "No fix was found", "bad")
    return Answer("No answer yet", "Inconclusive", "unsure", [] if verdict else [summary.reason])


def _stay_under(summary: Summary) -> Answer | None:
    """An earlier answer was held to its own sweep's rate, and this command has not restated it."""
    cell = cell_in_focus(summary)
    safe, limit = rates_for_job(summary, cell)
    is_moot = summary.status == "no_stable_setting" or "lr" in summary.unswept
    if not safe or is_moot or summary.to_launch != summary.recommended:
        return None
    has_setting = summary.to_launch_or_fix or guess_of(summary)
    others = "the settings above" if has_setting else subject(summary, cell.to_dict())
    line = f"We forecast that {_the_job(summary)} is safe up to that rate, with {others}."
    failures = [t for t in summary.trials if t.failed and t.job_cell == cell and is_of_its_cell(t)]
    lowest = min((t for t in failures if t.lr > safe), key=lambda t: t.lr, default=None)
    if lowest and not _own_config_names_two_rates(summary):
        line += f" A run at {format_rate(lowest.lr)} {_ending(lowest)}."
    elif not limit:
        line += " No higher rate was shown to be safe."
    return Answer(
        "Stay under", f"lr {format_rate(safe)}{_unlike_own(summary, cell)}", "plain", [line]
    )


def _unlike_own(summary: Summary, cell: Cell) -> str:
    """Where a cell differs from the user's, so that its safe rate is not taken for theirs."""
    if not summary.baseline:
        return ""
    own = Settings.from_dict(summary.baseline.settings).cell.axes()
    changed = {axis: value for axis, value in cell.axes().items() if own.get(axis) != value}
    return f", with {describe(changed)}" if changed else ""


def _ending(trial: TrialRow) -> str:
    if trial.crashed:
        return "raised an error"
    endings = {Outcome.NONFINITE: "went NaN", Outcome.DIVERGED: "diverged"}
    return endings.get(trial.outcome, "stopped learning")


def _own_config_names_two_rates(summary: Summary) -> bool:
    """With the rate to launch and the one to stay under, that leaves no room for another."""
    verdict = summary.baseline
    first = summary.to_launch_or_fix or guess_of(summary)
    if not (verdict and first):
        return False
    rates = {first["lr"], verdict.settings["lr"]}
    if verdict.fixes:
        rates.add(verdict.with_fix(verdict.fixes[0]).lr)
    elif verdict.better:
        rates.add(verdict.better.lr)
    return len(rates) > 2


def _own_config(summary: Summary, verdict: BaselineVerdict) -> Answer:
    lines = [_failures(verdict) or verdict.reason]
    safe, _ = rates_for_job(summary, Settings.from_dict(verdict.settings).cell)
    if verdict.fixes and summary.to_launch:
        fixed = subject(summary, verdict.with_fix(verdict.fixes[0]).to_dict())
        lines.append(f"One change fixes it: {fixed}.")
    elif verdict.better and not verdict.fixes and verdict.better.lr <= (safe or 0.0):
        lines.append(f"In short runs, lr {format_rate(verdict.better.lr)} learnt better.")
    headline = f"{VERDICTS[verdict.verdict]}: {subject(summary, verdict.settings)}"
    return Answer("Your config", headline, _TONES[verdict.verdict], lines)


def _failures(runs: Tally) -> str:
    """How many runs went wrong, and how; empty if none did."""
    if not runs.failures:
        return (
            f"{runs.stalled} of {counted(runs.runs, 'run')} did not learn." if runs.stalled else ""
        )
    count = f"{runs.failures} of {counted(runs.runs, 'run')}"
    if len(runs.failed_steps) == runs.failures == runs.nonfinite:
        return f"{count} went NaN by step {max(runs.failed_steps):,}."
    how = (
        "raised an error or exited"
        if runs.crashed == runs.failures
        else "broke or stopped learning"
    )
    return f"{count} {how} within {runs.steps:,} steps."


def _break(summary: Summary, verdict: BaselineVerdict) -> Answer:
    if verdict.verdict != "no_go":
        headline = "The data changes" if summary.diagnoses else "No break"
        return Answer(
            "Your job", headline if verdict.runs else "Not run", "unsure", [verdict.reason]
        )
    if not verdict.failed_steps:
        return Answer("Your job", "A break is coming", "bad", [verdict.reason])
    headline = f"It breaks {counted(verdict.failed_steps[0], 'step')} after the checkpoint"
    return Answer("Your job", headline, "bad", [verdict.reason])


def _cure(summary: Summary, verdict: BaselineVerdict) -> Answer:
    if verdict.fixes:
        fix = verdict.fixes[0]
        lines = [f"With that one change it held for {fix.steps:,} steps, well past the break."]
        if verdict.fixes[1:]:
            lines.append(f"It did best of the {len(verdict.fixes)} cures that held.")
        change = capitalised(change_words(fix.change, verdict.settings))
        return Answer("Launch with", change, "good", lines)
    if summary.to_launch_or_fix:
        return Answer("Launch with", "Your job as it is, under the guard", "unsure")
    was_tried = verdict.no_fix or verdict.partial_fixes
    return Answer(
        "Do not launch", "No cure that was tried holds" if was_tried else "No cure", "bad"
    )


def _limit_of_study(summary: Summary) -> Answer:
    cell = cell_in_focus(summary)
    entry = next((each for each in summary.region if each.cell == cell), summary.region[0])
    lines = [f"{capitalised(entry.reason)}."] if entry.reason else []
    if entry.lr_limit:
        lines.append(f"Half of the trials fail at lr {format_rate(entry.lr_limit)}.")
    if not entry.lr_safe:
        return Answer("No safe rate", "", "unsure", lines)
    scope = f"That holds for {subject(summary, entry.cell.to_dict())}, in runs as long as these."
    return Answer("Stay under", f"lr {format_rate(entry.lr_safe)}", "plain", [scope, *lines])


def _best_of_study(summary: Summary) -> Answer | None:
    best = best_trial(summary)
    if not best:
        return None
    line = f"Trial {best.number} ended lowest, at {best.final_loss:.3g}."
    safe, _ = rates_for_job(summary, best.job_cell)
    if safe and best.lr > safe:
        line += " On another seed, its rate may well fail."
    return Answer("Best trial", subject(summary, best.settings), "plain", [line])


def _compared(summary: Summary) -> Answer | None:
    if not (summary.recommended and summary.choices):
        return None
    wins = [_win(summary, choice) for choice in summary.choices if choice.beat]
    ties = [listed([_value(c), *c.tied], "or") for c in summary.choices if c.tied]
    if ties:
        wins.append(f"No difference in loss that we could see: {'; '.join(ties)}.")
    if unopposed := [_value(c) for c in summary.choices if c.basis == "not_compared"]:
        wins.append(f"Chosen without a comparison: {', '.join(unopposed)}.")
    return _row("Compared", " ".join(wins))


def _value(choice: Choice) -> str:
    return describe({choice.axis: choice.value}) or f"no {choice.axis}"


def _win(summary: Summary, choice: Choice) -> str:
    won = f"{_value(choice)} beat {listed(choice.beat)}"
    if choice.axis == "batch_size":
        won += ", on equal data" if summary.job_samples else ", at equal steps"
    return f"{capitalised(won) if choice.axis in ('batch_size', 'warmup_steps') else won}."


def _tested(summary: Summary) -> Answer | None:
    cost = summary.cost
    steps = summary.tested_steps
    job = summary.job_steps
    rates = len({trial.lr for trial in summary.trials})
    runs = counted(cost.trials, "run")
    if rates and summary.command != "rescue":
        runs += f" at {counted(rates, 'learning rate')}"
    if summary.forecast and (scale := summary.forecast.scale) and scale.sizes:
        sizes = f"{scale.sizes[0].size:,.10g} to {scale.sizes[-1].size:,.10g}"
        runs += f", {'most' if steps else 'all'} with {scale.param} {sizes},"
    if cost.share_of_job is None:
        return _row("Tested", f"{runs}.")
    if not summary.knows_length:
        return _row("Tested", f"Up to {steps:,} steps. {runs} took {duration(cost.seconds)}.")
    share = cost.share_of_job
    price = f"{percent(share)} of" if share < 1 else f"{share:,.1f} times"
    reach = f"All {job:,} steps. " if steps >= job else f"The first {steps:,} of {job:,} steps. "
    return _row(
        "Tested",
        f"{reach if steps else ''}{runs} took {duration(cost.seconds)}, {price} the job's cost.",
    )
