"""The report's sentences."""

import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stabsearch.core.axes import AXES
from stabsearch.core.settings import CURE_PREFIX, OPTIMIZER_PREFIX, describe, flattened, format_rate
from stabsearch.core.summary import (
    BaselineVerdict,
    Choice,
    Diagnosis,
    RegionEntry,
    Summary,
    Tally,
    TrialRow,
)
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.cures import cure_on
from stabsearch.report.forecast import NO_LIMIT, distance, forecast_lines, with_interval
from stabsearch.report.launch import launch_text

Tone = Literal["good", "bad", "unsure", "warning", "plain"]
_VERDICT_TONES: dict[str, Tone] = {"go": "good", "no_go": "bad", "marginal": "unsure"}
INFERRED_MARK = "?"
_CELL = (*AXES, "params", "optimizer", "max_grad_norm")
_AXIS_WORDS = {
    "warmup_steps": "warmup",
    "batch_size": "batch size",
    "max_grad_norm": "clipping",
    "warmup_start": "the starting learning rate",
}


@dataclass(frozen=True)
class Answer:
    title: str
    subject: str
    tone: Tone
    lines: list[str] = field(default_factory=list)
    # Text to copy as it is.
    code: str | None = None


def answers(summary: Summary) -> list[Answer]:
    """What the reader came for, most important first."""
    if summary.source == "study":
        return [_study(summary)]
    if summary.command == "rescue" and summary.baseline:
        return _rescue(summary, summary.baseline)
    found = [_baseline(summary, summary.baseline)] if summary.baseline else []
    if summary.command == "run" or summary.status == "no_stable_setting" or not found:
        found.append(_recommendation(summary))
    return found


def explain(diagnosis: Diagnosis) -> Answer:
    place = [f"trial {diagnosis.trial}"] * (diagnosis.trial is not None)
    place += [f"step {diagnosis.step}"] * bool(diagnosis.step)
    place += [f"rank {diagnosis.rank}"] * (diagnosis.rank is not None)
    lines = [diagnosis.finding]
    if diagnosis.ruled_out:
        lines.append(f"Ruled out: {'; '.join(diagnosis.ruled_out)}.")
    lines += [diagnosis.advice, f"Replay it: {diagnosis.command}" if diagnosis.command else ""]
    return Answer(
        f"Cause: {diagnosis.cause.replace('_', ' ')}",
        ", ".join(filter(None, [*place, diagnosis.phase, diagnosis.where])),
        "unsure" if diagnosis.fixable_by_settings else "bad",
        [line for line in lines if line],
    )


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:,.0%}"


def safe_rate(entry: RegionEntry) -> str:
    """A cell's highest safe rate, marked if it had no run; or a word for why it has none."""
    if entry.lr_safe is not None:
        return format_rate(entry.lr_safe) + (INFERRED_MARK if entry.reason else "")
    return {"mapped": "unproven", "no_rate_works": "none", "none_failed": "no failure"}.get(
        entry.state, entry.state
    )


def small_print(summary: Summary) -> list[Answer]:
    cost = summary.cost
    spent = f"{cost.steps:,} steps, in {duration(cost.seconds)}"
    price = f"{percent(share := cost.share_of_job or 0)} of the job: {spent}."
    if not math.isclose(share * summary.job_steps, cost.steps, rel_tol=0.1):
        price += " The share also counts evaluation, and each step's batch and model."
    parts = {
        "Cost": [price] * (cost.share_of_job is not None),
        "Not tested": summary.not_tested,
        "Note" + "s" * (len(summary.notes) > 1): summary.notes,
    }
    return [Answer(title, "", "plain", lines) for title, lines in parts.items() if lines]


def next_command(summary: Summary, folder: Path) -> str:
    """What to do next, as a command where there is one."""
    where = shlex.quote(str(folder))
    if summary.to_launch_or_fix:
        return f"stabsearch launch {where}"
    if summary.needed_share:
        return f"the same command, with --out {where} --set budget.share={summary.needed_share:g}"
    if summary.status == "no_stable_setting" or not all(
        each.fixable_by_settings for each in summary.diagnoses
    ):
        return "mend the cause above, and run the same command again"
    if summary.command == "rescue":
        if not summary.diagnoses or (summary.baseline and summary.baseline.untried):
            return f"the same command, with --out {where} and a larger budget"
        return "mend the cause above, or rescue the job from an earlier checkpoint"
    if summary.command == "check":
        return "the same command, with `run` in place of `check`, for a recommendation"
    return f"the same command, with --out {where}, to carry on"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def trials_line(summary: Summary) -> str:
    cost, counts = summary.cost, ", ".join(f"{n} {name}" for name, n in summary.outcomes.items())
    if degraded := sum(trial.degraded for trial in summary.trials):
        counts = counts.replace(" stable", f" stable of which {degraded} degraded")
    steps = f"{cost.steps:,} steps, {cost.search_steps:,} of them in the search"
    return f"Trials: {cost.trials} ({counts or 'none ended'}); {steps}."


def outcome_of(trial: TrialRow) -> str:
    return trial.outcome.value + ", degraded" * trial.degraded


def focus_of(summary: Summary) -> dict[str, Any]:
    """The settings that a reader is most likely to look for on the map."""
    if chosen := summary.recommended or (summary.baseline and summary.baseline.settings):
        return chosen
    best = _best_trial(summary)
    return best.job_settings if best else {}


def launch_of(summary: Summary) -> str | None:
    style, settings = summary.launch_style, summary.recommended
    return launch_text(style, settings) if style and settings else None


def taken(summary: Summary, settings: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that a script keeps to itself, whose values we do not know."""
    return {name: value for name, value in settings.items() if name not in summary.unswept}


def with_scale(summary: Summary, settings: dict[str, Any]) -> dict[str, Any]:
    """As they are written out. A script that sets its own rate is given the factor on it too."""
    scale = {"lr_scale": settings["lr"] / summary.own_lr} if summary.own_lr else {}
    return taken(summary, settings) | scale


def subject(summary: Summary, settings: dict[str, Any]) -> str:
    whole = "the whole study" if summary.source == "study" else "the script as it is"
    return describe(taken(summary, settings)) or whole


def _best_trial(summary: Summary) -> TrialRow | None:
    stable = (trial for trial in summary.trials if trial.outcome is Outcome.STABLE)
    ranked = (trial for trial in stable if trial.final_loss is not None)
    return min(ranked, key=lambda trial: trial.final_loss or 0.0, default=None)


def entry_in_focus(summary: Summary) -> RegionEntry | None:
    focus = summary.forecast.cell if summary.forecast else focus_of(summary)
    focus = {"optimizer": {}, **focus}
    own = (e for e in summary.region if all(getattr(e, k) == focus.get(k) for k in _CELL))
    return next(own, None)


def band_line(summary: Summary) -> str | None:
    """The rates that learn well, in the cell that the reader is most likely to look for."""
    entry = entry_in_focus(summary)
    if not (entry and entry.lr_good_low and entry.lr_good_high):
        return None
    low, high = format_rate(entry.lr_good_low), format_rate(entry.lr_good_high)
    above = (
        f" From {format_rate(entry.lr_degraded)}, runs are degraded." if entry.lr_degraded else ""
    )
    how = (
        "should learn well, judging by a neighbouring cell"
        if entry.band_inferred
        else "learnt well"
    )
    return f"Learning rates from {low} to {high} {how}.{above}" if low != high else None


def _study(summary: Summary) -> Answer:
    entry, best = entry_in_focus(summary) or summary.region[0], _best_trial(summary)
    line = f"No limit was found: {entry.reason}."
    if entry.lr_limit and entry.lr_limit_low and entry.lr_limit_high:
        rates = with_interval(entry.lr_limit, entry.lr_limit_low, entry.lr_limit_high)
        within = f" within {entry.steps:,} steps" * (entry.steps > 1)
        line = f"Half of the trials fail{within} at lr {rates}."
    lines = [line]
    if best:
        lines.append(
            f"Trial {best.number} ended lowest, at {best.final_loss:.3g} with lr "
            f"{format_rate(best.lr)}."
        )
    cell = subject(summary, {name: getattr(entry, name) for name in _CELL})
    return Answer("Limit", cell, "unsure", [*lines, summary.reason])


def _recommendation(summary: Summary) -> Answer:
    failed = [attempt for attempt in summary.attempts if not attempt.passed]
    baseline = summary.baseline.settings if summary.baseline else None
    earlier = [
        f"Turned down: {subject(summary, attempt.settings)} ({attempt.reason})."
        for attempt in failed
        if attempt.settings != baseline
    ]
    if not (summary.recommended and summary.confirmation):
        none_works = summary.status == "no_stable_setting"
        if (forecast := summary.forecast) and (lr := forecast.lr_unconfirmed) and not none_works:
            guess = subject(summary, {"lr": lr} | forecast.cell)
            if forecast.scale and not summary.needed_share:
                lines = [summary.reason, *forecast_lines(forecast, lr)]
                return Answer("Forecast alone", guess, "unsure", lines)
            earlier.insert(0, f"The best guess, which no run has confirmed, is {guess}.")
        title = "No stable setting" if none_works else "Inconclusive"
        return Answer(title, "", "bad" if none_works else "unsure", [summary.reason, *earlier])
    lines = [*_outlook(summary, summary.recommended, summary), _passed(summary.confirmation)]
    lines += [*map(_choice, summary.choices), *filter(None, [summary.reason]), *earlier]
    return Answer(
        "Recommended", subject(summary, summary.recommended), "good", lines, launch_of(summary)
    )


def _choice(choice: Choice) -> str:
    def listed(values: list[Any]) -> str:
        return " and ".join(map(str, values))

    chosen = describe({choice.axis: choice.value}) or f"No {choice.axis}"
    if choice.basis == "not_compared":
        return f"Chosen without a comparison on one seed: {chosen}."
    parts = [f"beat {listed(choice.beat)}"] if choice.beat else []
    if choice.tied:
        parts.append(f"was level with {listed(choice.tied)}")
    return f"Compared: {chosen} {', and '.join(parts)}."


def _baseline(summary: Summary, verdict: BaselineVerdict) -> Answer:
    if verdict.failures:
        lines = [_failed(verdict)]
    elif verdict.stalled:
        lines = [f"{verdict.stalled} of {verdict.runs} seeds stayed healthy but did not learn."]
    else:
        lines = [
            verdict.reason,
            *[_passed(verdict)] * bool(verdict.runs and verdict.verdict != "no_go"),
        ]
    if (better := verdict.better) and better.lr < verdict.settings["lr"]:
        what, sign = ("reward", -1) if better.by_reward else ("loss", 1)
        lines.insert(
            1,
            f"After {better.steps:,} steps its {'held-out ' * better.held_out}{what} is "
            f"{sign * better.own_loss:.3g}, where lr "
            f"{format_rate(better.lr)} reaches {sign * better.loss:.3g}.",
        )
    if (verdict.runs or verdict.horizon) and (
        verdict.verdict != "no_go" or (verdict.margin or 1) < 0.9
    ):
        lines += _outlook(summary, verdict.settings, verdict)
    if summary.command == "check" and summary.forecast and summary.forecast.lr_unconfirmed:
        lines.append(f"The forecast offers lr {format_rate(summary.forecast.lr_unconfirmed)}.")
    lines += [
        f"Fix: {change_words(fix.change, verdict.settings)} "
        f"({fix.failures} of {fix.runs} failed in {fix.steps:,} steps)."
        for fix in verdict.fixes
    ]
    lines += [_about_the_fixes(summary, verdict)] if verdict.fixes else []
    lines += _other_changes(summary, verdict)
    title = f"Your config: {verdict.verdict.upper().replace('_', '-')}"
    first = verdict.fixes[0] if verdict.fixes else None
    code = first.code if first and "cures" in first.change else None
    tone = _VERDICT_TONES[verdict.verdict]
    return Answer(title, subject(summary, verdict.settings), tone, lines, code)


def _rescue(summary: Summary, verdict: BaselineVerdict) -> list[Answer]:
    own = subject(summary, verdict.settings)
    if verdict.verdict != "no_go":
        title = "The data changes" if summary.diagnoses else "No break"
        return [Answer(title if verdict.runs else "Not run", own, "unsure", [verdict.reason])]
    if not verdict.failed_steps:
        return [Answer("A break is coming", own, "bad", [verdict.reason])]
    step = verdict.failed_steps[0]
    lines = [f"{verdict.reason} It began at step {step:,} from the checkpoint."]
    lines += _other_changes(summary, verdict)
    found = [Answer("The break", own, "bad", lines)]
    for rank, fix in enumerate(verdict.fixes, 1):
        loss = f"{'held-out' if fix.held_out else 'training'} loss of {fix.loss:.3g}"
        if fix.by_reward:
            loss = f"reward of {-(fix.loss or 0.0):.3g}"
        line = f"It held for {fix.steps:,} steps. Past the break it reached a {loss}."
        change = change_words(fix.change, verdict.settings)
        found.append(Answer(f"Cure {rank}", change, "good", [line], fix.code))
    if not verdict.fixes and (verdict.no_fix or verdict.partial_fixes):
        lines.append("No cure that was tried holds.")
    return found


def _other_changes(summary: Summary, verdict: BaselineVerdict) -> list[str]:
    """Those that are no fix."""
    lines = [
        f"Partial fix: {change_words(fix.change, verdict.settings)} ({fix.failures} of {fix.runs} "
        f"failed in {fix.steps:,} steps). But {fix.shortfall}."
        for fix in verdict.partial_fixes
    ]
    if verdict.no_fix:
        lines.append(f"No cure from changing only one of: {_axes(verdict.no_fix)}.")
    if verdict.untried:
        more = " `stabsearch check` spends more of it on fixes." * (summary.command == "run")
        lines.append(f"Not tried, since the budget ran out: {_axes(verdict.untried)}.{more}")
    return lines


def _axes(axes: list[str]) -> str:
    return ", ".join(_AXIS_WORDS.get(axis, axis.removeprefix(CURE_PREFIX)) for axis in axes)


def _about_the_fixes(summary: Summary, verdict: BaselineVerdict) -> str:
    retried = verdict.fixes[0].retried
    seeds = f"{retried} seeds" if retried > 1 else "seed"
    also = f", and cured the {seeds} that had failed" * bool(retried)
    if any(trial.miniature for trial in summary.trials):  # release 0.2 did not forecast its fixes
        return f"Each fix is a change on its own{also}. Check it before you launch."
    # Release 0.1 stored neither of these, and did not test a fix's margin.
    margin = f" It keeps a margin for the job{also}." * bool(retried or summary.forecast)
    return f"Each fix is a change on its own.{margin}"


def _passed(tally: Tally) -> str:
    if tally.repeats:
        return (
            f"It passed {tally.steps:,} steps. Its repeats came out identical, so they count as "
            "one run: let the trial's seed ({seed}, or trial.seed) decide, to test others."
        )
    if (tally.runs, tally.failures) == (1, 0):
        return f"Counted: it passed one run of {tally.steps:,} steps, which alone proves little."
    return (
        f"Counted: {tally.failures} of {tally.runs} fresh seeds failed in {tally.steps:,} steps "
        f"(risk under {tally.risk_upper_95:.0%}, at 95% confidence)."
    )


def _failed(tally: Tally) -> str:
    verb = "went NaN" if tally.nonfinite == tally.failures else "failed"
    if tally.crashed == tally.failures:
        verb = "raised or exited"
    if 0 < tally.nonfinite < tally.failures:
        verb += f" ({tally.nonfinite} with a NaN)"
    when = f" within {tally.steps:,} steps"
    if len(tally.failed_steps) == tally.failures:
        first, last = tally.failed_steps[0], tally.failed_steps[-1]
        when = (
            f", at step {first:,}" if first == last else f", between steps {first:,} and {last:,}"
        )
    return f"{tally.failures} of {tally.runs} seeds {verb}{when}."


def _outlook(
    summary: Summary, settings: dict[str, Any], part: Summary | BaselineVerdict
) -> list[str]:
    """The forecast belongs to the recommendation, or in a check to the config."""
    margin, horizon = part.margin, part.horizon
    is_offered = summary.command == "run" and summary.forecast and summary.forecast.lr_unconfirmed
    if summary.forecast and horizon and settings == focus_of(summary) and not is_offered:
        return forecast_lines(summary.forecast, settings["lr"])
    if not (margin and horizon and horizon.lr_limit_job):
        return [NO_LIMIT]
    limit = format_rate(horizon.lr_limit_job)
    source = f", extrapolated from {horizon.tested_steps:,} steps" if horizon.extrapolated else ""
    return [f"{distance(margin)} the limit for the job (lr {limit}{source})."]


def change_words(change: dict[str, Any], settings: dict[str, Any]) -> str:
    ((axis, value),) = change.items()
    if axis == "lr":
        return f"{'lower' if value < settings['lr'] else 'raise'} lr to {format_rate(value)}"
    ((name, cured_value),) = flattened(change).items()
    if (cure := cure_on(name)) and not name.startswith(OPTIMIZER_PREFIX):
        return cure.words(cured_value)
    return {
        "warmup_steps": f"lengthen warmup to {value} steps",
        "warmup_start": f"start the warmup from {value} of the peak",
    }.get(axis, f"use {describe(change)}")
