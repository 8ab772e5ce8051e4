"""The forecast for the whole job in one cell: its best rate and its limit, with their intervals."""

from stabsearch.core.summary import Forecast, ForecastPoint, Horizon, ScaleForecast
from stabsearch.mapping.evidence import Z_95
from stabsearch.mapping.growth import dangerous_growth
from stabsearch.mapping.job_limits import Limits
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.region import as_printed
from stabsearch.mapping.sizes import interval, scale_forecast
from stabsearch.stats.scaling import Estimate


def forecast_of(outlook: Outlook, lr: float | None, horizon: Horizon | None = None) -> Forecast:
    """`lr` is the rate whose risk is wanted, and `horizon` the cell's, if it has been stated."""
    cell = outlook.cell
    limits = outlook.limits
    rates = outlook.best_rates
    space = outlook.evidence.space
    plan = space.plan
    forecast = Forecast(
        steps=plan.steps_of_job(cell), params=dict(cell.params), cell=cell.to_dict()
    )
    if outlook.evidence.shows_learning:
        forecast.lr_safe = (horizon or outlook.horizon()).lr_safe_job
    if limits.is_bounded:
        forecast.lr_limit = as_printed(limits.at(plan.steps_of_job(cell)))
        forecast.lr_limit_low, forecast.lr_limit_high = map(as_printed, limits.job_interval())
        forecast.modelled_risk = lr and outlook.risk(lr)
    if best := rates.for_job:
        forecast = forecast.model_copy(update=interval("lr_best", best))
        forecast.judged_by = rates.judged_by
        if rates.unseen_passes:
            forecast.epochs = round(space.epochs(cell, plan.steps_of_job(cell)), 1)
    forecast.lengths = [
        ForecastPoint(
            steps=point.ranking.steps,
            size=point.seen.job.size if plan.scale else None,
            batch_size=point.ranking.lowest.cell.batch_size,
            trials=[trial.number for trial in point.ranking.losses],
            **interval("lr_best", point.seen),
        )
        for point in rates.points
    ]
    if plan.scale:
        forecast.scale = _across_sizes(outlook)
    return forecast


def _across_sizes(outlook: Outlook) -> ScaleForecast:
    evidence = outlook.evidence
    cell = outlook.cell
    rates = outlook.best_rates
    bounded = outlook.limits.is_bounded
    plan = evidence.space.plan
    own_limits = []
    assert plan.scale
    for small in filter(evidence.is_modelled, plan.small_cells(cell) if bounded else []):
        limits = Limits(evidence, small)
        job = evidence.space.job_of(small, plan.steps_of_job(cell))
        low, high = limits.job_interval()
        own_limits.append(
            Estimate(job, limits.at(plan.steps_of_job(cell)), (high - low) / (2 * Z_95))
        )
    best = rates.trend.shifted(rates.lift) if rates.points else None
    trend = evidence.limits_by_size(cell) if bounded else None
    found = scale_forecast(plan.scale.param, rates.job, best, trend, own_limits)
    # An fp16 cell that was passed over for its activations is worth a warning too.
    halves = [each for each in plan.mapped_cells if each.precision.startswith("fp16")]
    growths = (g for c in [*halves, cell] for g in dangerous_growth(evidence, c))
    found.growth = list({each.quantity: each for each in growths}.values())
    return found
