"""The sentences of a forecast. All of them are of what is modelled, and say so."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Forecast, ScaleForecast
from stabsearch.report.answer import Answer
from stabsearch.report.wording import MEASURES

# No model fitted on a few runs can tell smaller risks apart.
LEAST_RISK = 0.01
NO_LIMIT = "No learning rate that was tried failed, so the distance to the limit is not known."


def risk_words(risk: float) -> str:
    return f"under {LEAST_RISK:.0%}" if risk < LEAST_RISK else f"{min(risk, 1 - LEAST_RISK):.0%}"


def forecast_lines(forecast: Forecast) -> list[str]:
    sizes = size_lines(forecast.scale) if forecast.scale else []
    return [*_best_rate(forecast), _limit(forecast), *sizes]


def size_lines(scale: ScaleForecast) -> list[str]:
    name = scale.param
    lines = []
    slopes = {"the best rate": scale.best_slope, "the limit": scale.limit_slope}
    powers = [f"{what} goes as {name}^{p + 0.0:.2f}" for what, p in slopes.items() if p is not None]
    if powers:
        sizes = " to ".join(f"{point.size:,.10g}" for point in (scale.sizes[0], scale.sizes[-1]))
        lines.append(f"Fitted on {name} {sizes}: {', and '.join(powers)}.")
    if test := scale.backtest:
        lines.append(
            f"Backtest: the smaller sizes put the best rate at {name} {test.size:,.10g} at "
            f"{format_rate(test.lr_predicted)}, and at the length that was run it was "
            f"{format_rate(test.lr_measured)}, a miss of {2 ** abs(test.miss_octaves):.1f}x."
        )
    if not scale.on_a_line:
        lines.append(
            "The sizes do not lie on a line, so the intervals are wider. Add a larger one."
        )
    return lines


def _best_rate(forecast: Forecast) -> list[str]:
    if not (forecast.lr_best and forecast.lr_best_low and forecast.lr_best_high):
        return []
    line = (
        f"Best rate: {with_interval(forecast.lr_best, forecast.lr_best_low, forecast.lr_best_high)}"
    )
    if not forecast.judged_by:
        return [f"{line}."]
    lengths = sorted({point.steps for point in forecast.lengths})
    steps = f"{lengths[0]:,} to {lengths[-1]:,}" if lengths[1:] else f"{lengths[0]:,}"
    return [f"{line}, by {MEASURES[forecast.judged_by]} in runs of {steps} steps."]


def _limit(forecast: Forecast) -> str:
    if not (forecast.lr_limit and forecast.lr_limit_low and forecast.lr_limit_high):
        return NO_LIMIT
    rates = with_interval(forecast.lr_limit, forecast.lr_limit_low, forecast.lr_limit_high)
    return f"Limit, at which half of jobs would break: {rates}."


def with_interval(lr: float, low: float, high: float) -> str:
    return f"{format_rate(lr)} (90% interval {format_rate(low)} to {format_rate(high)})"


def table_answer(forecast: Forecast) -> Answer:
    """The forecast from a table of runs."""
    job = forecast.params | {"steps": forecast.steps} | forecast.cell
    subject = ", ".join(f"{name} {value:,}" for name, value in job.items() if value)
    lines = [*forecast_lines(forecast), "Nothing was run to confirm it."]
    lines += [f"Warning: {warning}" for warning in forecast.warnings]
    return Answer("Forecast", subject, "unsure", lines)
