"""The words for settings, changes and quantities, which every part of a report shares."""

from collections.abc import Sequence
from typing import Any

from stabsearch.core.settings import CURE_PREFIX, OPTIMIZER_PREFIX, describe, flattened, format_rate
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.diagnosis.cures import cure_on

VERDICTS = {"go": "Go", "marginal": "Marginal", "no_go": "No-go"}
MEASURES = {"held_out": "held-out loss", "training": "training loss", "reward": "reward"}
_AXIS_WORDS = {
    "warmup_steps": "warmup",
    "batch_size": "batch size",
    "max_grad_norm": "clipping",
    "warmup_start": "the starting learning rate",
}


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:,.0%}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def axis_words(axis: str) -> str:
    name = axis.removeprefix(CURE_PREFIX).removeprefix(OPTIMIZER_PREFIX)
    return _AXIS_WORDS.get(axis, name)


def outcome_of(trial: TrialRow) -> str:
    return f"{trial.outcome.value}, degraded" if trial.degraded else trial.outcome.value


def taken(summary: Summary, settings: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that a script keeps to itself, whose values we do not know."""
    return {name: value for name, value in settings.items() if name not in summary.unswept}


def with_scale(summary: Summary, settings: dict[str, Any]) -> dict[str, Any]:
    """As they are written out. A script that sets its own rate is given the factor on it too."""
    scale = {"lr_scale": settings["lr"] / summary.own_lr} if summary.own_lr else {}
    return taken(summary, settings) | scale


def subject(summary: Summary, settings: dict[str, Any]) -> str:
    """Whole settings, or a cell, as a person would say them."""
    shown = taken(summary, settings)
    cures = shown.pop("cures", {})
    if summary.command == "rescue":  # a resumed schedule may rise, and that is no warmup
        shown.pop("warmup_steps", None)
    whole = "the whole study" if summary.source == "study" else "the script as it is"
    changes = [change_words({"cures": {name: value}}, settings) for name, value in cures.items()]
    return "; ".join([describe(shown) or whole, *changes])


def change_words(change: dict[str, Any], settings: dict[str, Any]) -> str:
    """One change to `settings`, as an instruction."""
    ((axis, value),) = flattened(change).items()
    if axis == "lr":
        return f"{'lower' if value < settings['lr'] else 'raise'} lr to {format_rate(value)}"
    cure = cure_on(axis)
    if cure and not axis.startswith(OPTIMIZER_PREFIX):
        return cure.words(value)
    return {
        "warmup_steps": f"lengthen the warmup to {value} steps",
        "warmup_start": f"start the warmup from {value} of the peak",
    }.get(axis, f"use {describe(change)}")
