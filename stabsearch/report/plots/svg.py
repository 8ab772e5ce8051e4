"""Draw a chart. Whatever lies off its scale is marked in a row beyond the edge, never on it."""

import itertools
import math
from collections.abc import Iterator

from markupsafe import Markup

from stabsearch.report.plots.chart import Band, Chart, Item, Line, Mark, Text, format_number

WIDTH, LEFT, RIGHT, ROW = 360, 62, 346, 13
# Marks that are this far apart can be told apart.
APART = 9
_ROUND, _SQUARE = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0", "M-3-3h6v6h-6z"
_SHAPES = {
    "degraded": "M-3.5 2.5h7l-3.5-6z",
    "stalled": "M-3.5-2.5h7l-3.5 6z",
    "nonfinite": "M-3-3l6 6m0-6l-6 6",
    "broke": _SQUARE,
    "crashed": "M-4 0h8m-4-4v8",
    "yours": "M0-7l7 7l-7 7l-7-7z",
    "recommended": "M0-8l2 5.5h5.6l-4.5 3.5l1.6 5.5l-4.7-3.2l-4.7 3.2l1.6-5.5l-4.5-3.5h5.6z",
    "best": _SQUARE,
    "limit": "M0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
    "at-least": "M-4 0h9m-4-4l4 4l-4 4",
    "above": "M0 5v-10m-3.5 4l3.5-4l3.5 4",
    "below": "M0-5v10m-3.5-4l3.5 4l3.5-4",
}


def _element(tag: str, content: str | None = None, **attributes: object) -> Markup:
    def text(value: object) -> object:
        return f"{value:.1f}" if isinstance(value, float) else value

    given = ((name.strip("_").replace("_", "-"), value) for name, value in attributes.items())
    words = Markup("").join(
        Markup(' {}="{}"').format(n, text(v)) for n, v in given if v is not None
    )
    return Markup("<{0}{1}>{2}</{0}>").format(tag, words, content or "")


def _classes(item: Item) -> str:
    kind = type(item).__name__.lower()
    return f"{kind} {item.style}" + (f" series-{item.series}" if item.series is not None else "")


def _shape(item: Item, x: float, y: float, arrow: str = "") -> Markup:
    shape = _SHAPES.get(arrow or item.style.split()[0], _ROUND)
    kind = _classes(item).replace("line", "mark", 1)
    if arrow:
        kind += " arrow"
    return _element("path", d=shape, transform=f"translate({x:.1f} {y:.1f})", class_=kind)


def key_of(item: Item) -> Markup:
    """Its sample in a legend."""
    if isinstance(item, Band):
        sample = _element("rect", x=-8, y=-6, width=16, height=12, class_=_classes(item))
    elif isinstance(item, Line):
        sample = _element("path", d="M-9 0h18", class_=_classes(item))
    else:
        sample = _shape(item, 0, 0)
    return _element("svg", sample, viewBox="-9 -9 18 18", aria_hidden="true")


def draw(chart: Chart, name: str, address: str) -> Markup:
    """`name` is unique in the page. A trial's link is `address` and its number."""
    return _Canvas(chart, name, address).draw()


class _Canvas:
    def __init__(self, chart: Chart, name: str, address: str) -> None:
        self._chart = chart
        self._name = name
        self._address = address
        is_above = any(y > chart.y.high for y in chart.heights())
        has_no_value = any(isinstance(item, Mark) and item.y is None for item in chart.items)
        self._top = ROW * sum([is_above, has_no_value]) + 4.0
        self._bottom = self._top + chart.height
        self._rows = {
            "above": self._top - 0.6 * ROW,
            chart.no_value: self._top - (0.6 + is_above) * ROW,
            "below": self._bottom + 0.6 * ROW,
        }
        self._used_rows: set[str] = set()
        self._placed: list[tuple[float, float]] = []
        self._linked: set[int] = set()

    def draw(self) -> Markup:
        bands = [self._band(item) for item in self._chart.items if isinstance(item, Band)]
        parts = [self._line(item) for item in self._chart.items if isinstance(item, Line)]
        parts += [self._mark(item) for item in self._chart.items if isinstance(item, Mark)]
        parts += [self._text(item) for item in self._chart.items if isinstance(item, Text)]
        foot = self._bottom + (ROW if "below" in self._used_rows else 0)
        box = f"0 0 {WIDTH} {foot + 34:.0f}"
        content = Markup("").join([*bands, *self._axes(foot), *parts])
        return _element("svg", content, viewBox=box, role="group", aria_label=self._chart.title)

    def _x(self, value: float) -> float:
        return LEFT + (RIGHT - LEFT) * self._chart.x.share(value)

    def _y(self, value: float) -> float:
        return self._bottom - self._chart.height * self._chart.y.share(value)

    def _side(self, value: float) -> str:
        if value > self._chart.y.high:
            return "above"
        return "below" if value < self._chart.y.low else ""

    def _row(self, name: str) -> float:
        self._used_rows.add(name)
        return self._rows[name]

    def _axes(self, foot: float) -> Iterator[Markup]:
        x, y = self._chart.x, self._chart.y
        yield _element("path", d=f"M{LEFT} {self._top}V{self._bottom}H{RIGHT}", class_="axis")
        for value, text in y.ticks.items():
            if y.log or y.names is None:  # a row of a category needs no line
                yield _element("path", d=f"M{LEFT} {self._y(value):.1f}H{RIGHT}", class_="grid")
            at = min(max(self._y(value), self._top + 3), self._bottom - 3) + 3.5
            yield _element("text", text, x=LEFT - 4, y=at, class_="tick y")
        for value, text in x.ticks.items():
            yield _element("path", d=f"M{self._x(value):.1f} {self._bottom}v3", class_="axis")
            yield _element("text", text, x=self._x(value), y=foot + 14, class_="tick x")
        for name in sorted(self._used_rows):
            yield _element("text", name, x=LEFT - 4, y=self._rows[name] + 3.5, class_="row")
        yield _element("text", x.label, x=(LEFT + RIGHT) / 2, y=foot + 28, class_="label")
        turned = f"translate(10 {(self._top + self._bottom) / 2}) rotate(-90)"
        yield _element("text", y.label, transform=turned, class_="label")

    def _band(self, band: Band) -> Markup:
        left = max(LEFT, self._x(band.left)) if band.left is not None else LEFT
        right = min(RIGHT, self._x(band.right)) if band.right is not None else RIGHT
        top = max(self._top, self._y(band.top)) if band.top is not None else self._top
        bottom = self._bottom if band.bottom is None else min(self._bottom, self._y(band.bottom))
        if right <= left or bottom <= top:
            return Markup()
        size = {"width": float(right - left), "height": bottom - top}
        return _element("rect", None, x=left, y=top, **size, class_=_classes(band))

    def _text(self, text: Text) -> Markup:
        x, anchor = (LEFT + 4.0, "start") if text.x is None else (self._x(text.x), "middle")
        return _element(
            "text", text.text, x=x, y=self._y(text.y), text_anchor=anchor, class_=text.style
        )

    def _mark(self, mark: Mark) -> Markup:
        arrow = "" if mark.y is None else self._side(mark.y)
        title = mark.title
        y = self._row(arrow or self._chart.no_value) if arrow or mark.y is None else self._y(mark.y)
        x = self._x(mark.x)
        y = self._aside(x, y, self._y(0) - self._y(mark.room) if mark.room else 0.0)
        if arrow:
            title = f"{title} (off the scale)".strip()
        target = _element("circle", cx=x, cy=y, r=APART / 2) if mark.trial is not None else ""
        return self._linking(mark, Markup(target) + _shape(mark, x, y, arrow), title)

    def _aside(self, x: float, y: float, room: float) -> float:
        """The nearest place that is clear of the marks so far, or else the clearest."""
        if not room:
            return y
        near = [place for place in self._placed if abs(place[0] - x) < APART]
        places = (y + n * room / 4 for n in sorted(range(-4, 5), key=abs))
        y = max(places, key=lambda at: min([APART, *(math.dist((x, at), each) for each in near)]))
        self._placed.append((x, y))
        return y

    def _line(self, line: Line) -> Markup:
        path = ""
        arrows = Markup()
        pen = None
        runs = itertools.groupby(line.points, key=lambda point: point[1] is None)
        for run in ([(x, y) for x, y in run if y is not None] for _, run in runs):
            places = [(self._x(x), self._y(y)) for x, y in run]
            for start, end in itertools.pairwise(places if places[1:] else 2 * places):
                if piece := self._inside(start, end):
                    move, to = (f"{x:.1f} {y:.1f}" for x, y in piece)
                    path = path + (f"L{to}" if move == pen else f"M{move}L{to}")
                    pen = to
        for side, furthest in (("above", max), ("below", min)):
            beyond = [(y, x) for x, y in line.points if y is not None and self._side(y) == side]
            if beyond and line.trial is not None:  # other lines join marks, which have their own
                y, x = furthest(beyond)
                reach = _element("title", f"{line.title}: it reaches {format_number(y)}")
                arrows += _element("g", reach + _shape(line, self._x(x), self._row(side), side))
        return self._linking(
            line, _element("path", d=path, class_=_classes(line)) + arrows, line.title
        )

    def _inside(
        self, start: tuple[float, float], end: tuple[float, float]
    ) -> list[tuple[float, float]]:
        """The part of a segment that is on the scale."""
        (x0, y0) = start
        (x1, y1) = end
        if max(y0, y1) < self._top - 0.01 or min(y0, y1) > self._bottom + 0.01:
            return []
        ys = [min(max(y, self._top), self._bottom) for y in (y0, y1)]
        return (
            [start, end] if y0 == y1 else [(x0 + (x1 - x0) * ((y - y0) / (y1 - y0)), y) for y in ys]
        )

    def _linking(self, item: Item, drawn: Markup, title: str) -> Markup:
        content = (_element("title", title) if title else Markup()) + drawn
        if item.trial is None or not self._address:
            return _element("g", content) if title else drawn
        # One stop of the Tab key for each chart. The table of trials has every link.
        is_first = not self._linked
        is_new = item.trial not in self._linked
        self._linked.add(item.trial)
        return _element(
            "a",
            content,
            href=f"{self._address}{item.trial}",
            id=f"{self._name}-{item.trial}" if is_new else None,
            tabindex=0 if is_first else -1,
            class_="trial",
        )
