"""What a plot shows, in the data's own units. Nothing here knows of pixels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stabsearch.core.settings import format_rate, format_scientific

# An axis is logarithmic when its values span this ratio, and then spans at most this one.
LOG_RATIO, WIDEST_RATIO = 30.0, 1e18
# So that the difference of two losses is finite.
_LARGEST = 1e300
RATE = "learning rate"


def format_number(value: float) -> str:
    size = abs(value)
    if not size or 0.01 <= size < 1e6:
        return f"{value:,.0f}" if size >= 1000 else f"{value:.4g}"
    return format_scientific(value)


@dataclass(frozen=True)
class Scale:
    label: str
    low: float
    high: float
    log: bool = False
    # In place of round numbers: the positions to name.
    names: Mapping[float, str] | None = None

    def share(self, value: float) -> float:
        """0 at its low end, and 1 at its high one."""
        if self.log:
            span = math.log(self.high) - math.log(self.low)
            return (math.log(max(value, 1 / _LARGEST)) - math.log(self.low)) / span
        return (min(max(value, -_LARGEST), _LARGEST) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> Mapping[float, str]:
        if self.names is not None:
            return self.names
        values = self._ratios() if self.log else []
        return {value: self._name(value) for value in (values if values[1:] else self._steps())}

    def _name(self, value: float) -> str:
        if self.label == RATE:
            return format_rate(value)
        is_narrow = self.high - self.low < abs(self.high) / 200
        return f"{value:.8g}" if is_narrow else format_number(value)

    def _ratios(self) -> list[float]:
        first, last = math.floor(math.log10(self.low)), math.floor(math.log10(self.high))
        decades = math.log10(self.high) - math.log10(self.low)
        digits = (1, 2, 5) if decades < 1.8 else (1, 3) if decades < 3.2 else (1,)
        powers = range(first, last + 1, math.ceil(decades / 6))
        values = (float(f"{digit}e{power}") for power in powers for digit in digits)
        return [value for value in values if self.low <= value <= self.high]

    def _steps(self) -> list[float]:
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 5))
        step = unit * next(times for times in (1, 2, 5, 10) if span / (unit * times) <= 6)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [float(f"{count * step:.12g}") for count in counts]


def ratio_scale(label: str, values: Sequence[float]) -> Scale:
    """One that holds them all."""
    return Scale(label, min(values) / 1.4, max(values) * 1.4, log=True)


def rate_scale(rates: Sequence[float]) -> Scale:
    return ratio_scale(RATE, rates)


def value_scale(label: str, values: Sequence[float], widest: float = WIDEST_RATIO) -> Scale:
    """One that holds them, but for those over `widest` times smaller than the largest."""
    values = [min(max(value, -_LARGEST), _LARGEST) for value in values] or [0.0]
    low, high = min(values), max(values)
    if low > 0 and high > LOG_RATIO * low:
        return ratio_scale(label, [max(low, high / widest, 1 / _LARGEST), high])
    is_flat = high - low <= max(1e-6 * abs(high), 1 / _LARGEST)
    room = 0.06 * (max(abs(high), 1e-9) if is_flat else high - low)
    return Scale(label, low - room, high + room)


@dataclass(frozen=True, kw_only=True)
class Item:
    # Its class in report.css, and its words in the legend.
    style: str
    label: str = ""
    # What a pointer or a screen reader is told, and the trial that it leads to.
    title: str = ""
    trial: int | None = None
    # A number for its colour, in place of its style's.
    series: int | None = None


@dataclass(frozen=True, kw_only=True)
class Mark(Item):
    x: float
    # None for a run that left no value. It is drawn in a row of its own.
    y: float | None
    # Where the rows are categories: how far it may step up or down for others.
    room: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Line(Item):
    # A None breaks it.
    points: Sequence[tuple[float, float | None]]


@dataclass(frozen=True, kw_only=True)
class Band(Item):
    """None is the chart's edge."""

    left: float | None = None
    right: float | None = None
    bottom: float | None = None
    top: float | None = None


@dataclass(frozen=True, kw_only=True)
class Text(Item):
    style: str = "remark"
    # None is the chart's left edge.
    x: float | None
    y: float
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    x: Scale
    y: Scale
    items: Sequence[Item]
    # The name of the row for marks that have no value.
    no_value: str = "failed"
    height: int = 190

    def heights(self) -> Iterator[float]:
        for item in self.items:
            if isinstance(item, Mark | Line):
                points = item.points if isinstance(item, Line) else [(item.x, item.y)]
                yield from (y for _, y in points if y is not None)

    @property
    def off_scale(self) -> str:
        """What lies beyond the vertical axis. The horizontal one always holds everything."""
        values = list(self.heights())
        low, high = min(values, default=self.y.low), max(values, default=self.y.high)
        name = format_rate if self.y.label == RATE else format_number
        ends = []
        if high > self.y.high:
            ends.append(f"up to {name(high)}")
        if low < self.y.low:
            ends.append(f"down to {name(low)}")
        return f"Off the scale: {' and '.join(ends)}." if ends else ""


@dataclass(frozen=True)
class Plot:
    """Charts that share a legend."""

    name: str
    charts: Sequence[Chart]
    caption: str = ""

    @property
    def legend(self) -> list[Item]:
        items = [item for chart in self.charts for item in chart.items]
        found = {item.label: item for item in items if item.label}
        order: list[type[Item]] = [Band, Line, Mark]
        return sorted(found.values(), key=lambda item: order.index(type(item)))
