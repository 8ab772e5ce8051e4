"""What the reader of a report should do next."""

import shlex
from pathlib import Path

from stabsearch.core.summary import Summary
from stabsearch.report.answer import Answer
from stabsearch.report.launch import launch_text


def next_step(summary: Summary, folder: Path | None) -> Answer:
    """A command where there is one. Without a `folder`, in the words of the service's page."""
    if summary.source == "study":
        return Answer("Next", "", "plain", [summary.reason])
    if folder and summary.to_launch_or_fix:
        return Answer("Next", "", "plain", code=f"stabsearch launch {shlex.quote(str(folder))}")
    return Answer("Next", "", "plain", [_in_words(summary, folder)])


def filled_command(summary: Summary) -> Answer | None:
    """A command that takes its settings as arguments is also given whole, to be copied."""
    style = summary.launch_style
    settings = summary.to_launch_or_fix
    if not (style and settings and style["style"] == "command") or "cures" in settings:
        return None
    return Answer("Or by hand", "", "plain", code=launch_text(style, settings))


def _in_words(summary: Summary, folder: Path | None) -> str:
    if summary.to_launch_or_fix:
        return "Launch your job with those settings."
    again = "Extend this sweep"
    if folder:
        again = f"Run the same command with --out {shlex.quote(str(folder))}"
    if summary.needed_share:
        budget = f"budget.share={summary.needed_share:g}"
        return f"{again} --set {budget}" if folder else f"{again}, with {budget}."
    has_fault = not all(each.fixable_by_settings for each in summary.diagnoses)
    if has_fault or summary.status == "no_stable_setting":
        return "Mend the cause above, and then test the job again."
    if summary.command == "rescue":
        if not summary.diagnoses or (summary.baseline and summary.baseline.untried):
            return f"{again}, and a larger budget."
        return "Mend the cause above, or rescue the job from an earlier checkpoint."
    if summary.cannot_tell:
        return "Make the change above, and then test the job again."
    if not summary.confirms:
        return "For a setting to launch, test the job again without `confirm: false`."
    if summary.command == "check" and summary.baseline and summary.baseline.runs:
        how = "Run the same command with `run` in place of `check`" if folder else "Start a sweep"
        return f"{how}, for a recommendation."
    return f"{again}, to carry on."
