"""The sentences of a comparison of two sweeps."""

from stabsearch.core.comparison import Comparison, Figure, Shift
from stabsearch.core.settings import PARAM_PREFIX, describe, format_rate
from stabsearch.report.answer import Answer

MAX_CELLS = 12
_QUANTITIES = {
    "limit": "Limit in a trial",
    "mean_limit": "Limit in a trial, mean of the cells",
    "job_limit": "Limit for the job",
    "best_rate": "Best rate for the job",
}


def comparison_answer(comparison: Comparison) -> Answer:
    shifts = shown_shifts(comparison)
    lines = [f"{label_of(shift)}: {_movement(shift)}." for shift in shifts]
    if hidden := len(comparison.shifts) - len(shifts):
        lines.append(f"{hidden:,} more cells moved less. --json has them all.")
    if not any(shift.quantity == "best_rate" for shift in shifts):
        lines.append("Best rates were not compared: that takes two forecasts of the same job.")
    lines += [
        f"Changed: {name.removeprefix(PARAM_PREFIX)}, from {old} to {new}."
        for name, (old, new) in comparison.changed.items()
    ]
    lines += [f"Warning: {warning}" for warning in comparison.warnings]
    subject = f"{comparison.old} to {comparison.new}"
    if comparison.limit_fell:
        return Answer("A limit fell", subject, "bad", lines)
    if comparison.conclusive:
        return Answer("No limit fell", subject, "good", lines)
    return Answer("Inconclusive", subject, "unsure", lines)


def shown_shifts(comparison: Comparison) -> list[Shift]:
    """Of many cells, those that fell or moved furthest."""
    cells = [shift for shift in comparison.shifts if shift.quantity == "limit"]
    cells.sort(key=lambda s: (s.move != "fell", s.move == "same", -abs(s.octaves or 0.0)))
    hidden = {id(shift) for shift in cells[MAX_CELLS:]}
    return [shift for shift in comparison.shifts if id(shift) not in hidden]


def label_of(shift: Shift) -> str:
    return ", ".join(filter(None, [_QUANTITIES[shift.quantity], describe(shift.cell)]))


def _movement(shift: Shift) -> str:
    rates = f"{rate_of(shift.old)} to {rate_of(shift.new)}"
    if shift.move == "unknown":
        return f"{rates}, which cannot be compared"
    if shift.octaves is None or shift.noise_octaves is None:
        return rates if shift.move == "same" else f"{shift.move} from {rates}"
    noise = f"{2**shift.noise_octaves:.1f}x"
    if shift.move != "same":
        return f"{shift.move} {2 ** abs(shift.octaves):.1f}x, from {rates} (noise {noise})"
    return f"{rates}, within the noise of {noise}" if shift.old.kind != "above" else rates


def rate_of(figure: Figure) -> str:
    if figure.lr:
        rate = format_rate(figure.lr)
        return f"above {rate}" if figure.kind == "above" else rate
    return "no working rate" if figure.kind == "none" else "not run"
