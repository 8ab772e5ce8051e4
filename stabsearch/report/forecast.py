"""The sentences of a forecast. All of them are of what is modelled, and say so."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Forecast, ScaleForecast

# No model fitted on a few runs can tell smaller risks apart.
LEAST_RISK = 0.01
NO_LIMIT = "No learning rate that was tried failed, so the distance to the limit is not known."


def forecast_lines(forecast: Forecast, lr: float) -> list[str]:
    """`lr` is the rate that the reader would launch."""
    sizes = size_lines(forecast.scale) if forecast.scale else []
    safe = [f"Stay under lr {format_rate(forecast.lr_safe)}."] if forecast.lr_safe else []
    return [*safe, *_best_rate(forecast), _limit(forecast, lr), *sizes]


def size_lines(scale: ScaleForecast) -> list[str]:
    name, lines = scale.param, []
    slopes = {"the best rate": scale.best_slope, "the limit": scale.limit_slope}
    powers = [f"{what} goes as {name}^{p + 0.0:.2f}" for what, p in slopes.items() if p is not None]
    if powers:
        sizes = " to ".join(f"{point.size:,.10g}" for point in (scale.sizes[0], scale.sizes[-1]))
        lines.append(f"Fitted on {name} {sizes}: {', and '.join(powers)}.")
    if test := scale.backtest:
        lines.append(
            f"Backtest: the smaller sizes put the best rate at {name} {test.size:,.10g} at "
            f"{format_rate(test.lr_predicted)}, and at the length that was run it was "
            f"{format_rate(test.lr_measured)}, a miss of {abs(test.miss_octaves):.1f} octave."
        )
    if not scale.on_a_line:
        lines.append(
            "The sizes do not lie on a line, so the intervals are wider. Add a larger one."
        )
    return lines


def distance(margin: float) -> str:
    return f"{margin:.1f}x below" if margin >= 1 else f"{1 / margin:.1f}x above"


def _best_rate(forecast: Forecast) -> list[str]:
    if not (forecast.lr_best and forecast.lr_best_low and forecast.lr_best_high):
        return []
    rates = with_interval(forecast.lr_best, forecast.lr_best_low, forecast.lr_best_high)
    names = {"held_out": "held-out loss", "reward": "reward"}
    loss = names.get(forecast.judged_by or "", "training loss")
    first, last = (end(point.steps for point in forecast.lengths) for end in (min, max))
    steps = f"{first:,}" + f" to {last:,}" * (last > first)
    return [f"Forecast best rate for the job: {rates}, by {loss} in runs of {steps} steps."]


def _limit(forecast: Forecast, lr: float) -> str:
    if not (forecast.lr_limit and forecast.lr_limit_low and forecast.lr_limit_high):
        return NO_LIMIT
    rates = with_interval(forecast.lr_limit, forecast.lr_limit_low, forecast.lr_limit_high)
    risk = forecast.modelled_risk or 0.0
    words = f"under {LEAST_RISK:.0%}" if risk < LEAST_RISK else f"{min(risk, 1 - LEAST_RISK):.0%}"
    return (
        f"Forecast limit for the job: {rates}. This rate is {distance(forecast.lr_limit / lr)} "
        f"it, for a modelled risk of {words}."
    )


def with_interval(lr: float, low: float, high: float) -> str:
    ends = (format_rate(float(f"{end:.2g}")) for end in (low, high))
    return f"{format_rate(lr)} (90% interval {' to '.join(ends)})"


def table_text(forecast: Forecast) -> str:
    """The forecast from a table of runs."""
    job = forecast.params | {"steps": forecast.steps} | forecast.cell
    subject = ", ".join(f"{name} {value:,}" for name, value in job.items() if value)
    rates = {
        "Best rate": (forecast.lr_best, forecast.lr_best_low, forecast.lr_best_high),
        "Limit": (forecast.lr_limit, forecast.lr_limit_low, forecast.lr_limit_high),
    }
    lines = [
        f"{name}: {with_interval(lr, low, high)}." if lr and low and high else NO_LIMIT
        for name, (lr, low, high) in rates.items()
    ]
    lines += size_lines(forecast.scale) if forecast.scale else []
    title = f"Forecast{f' for {subject}' * bool(subject)}. Nothing was run to confirm it."
    warnings = [f"Warning: {warning}" for warning in forecast.warnings]
    return "\n".join([title, *(f"  {line}" for line in lines), *warnings])
