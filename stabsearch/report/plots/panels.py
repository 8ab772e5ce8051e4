"""Cut the region into rate-by-warmup panels, and choose which to show when there are many."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from stabsearch.core.summary import RegionEntry, Summary
from stabsearch.report.wording import focus_of, subject

MAX_PANELS = 24
_SHARED = ("precision", "batch_size", "params", "optimizer", "max_grad_norm")


@dataclass(frozen=True)
class Panel:
    title: str
    precision: str
    batch_size: int
    params: dict[str, Any]
    optimizer: dict[str, float]
    max_grad_norm: float | None
    entries: list[RegionEntry]

    @classmethod
    def of(cls, summary: Summary, settings: dict[str, Any], entries: list[RegionEntry]) -> Self:
        cell: dict[str, Any] = {name: settings.get(name) for name in _SHARED}
        cell["optimizer"] = settings.get("optimizer", {})
        return cls(title=subject(summary, cell), entries=entries, **cell)

    def holds(self, settings: dict[str, Any]) -> bool:
        return not self.distance_to(settings)

    def distance_to(self, settings: dict[str, Any]) -> float:
        params = settings.get("params", {})
        optimizer = settings.get("optimizer", {})
        options = optimizer.keys() | self.optimizer.keys()
        return (
            2 * sum(params.get(name) != value for name, value in self.params.items())
            + sum(optimizer.get(name) != self.optimizer.get(name) for name in options)
            + 0.5 * (settings.get("precision") != self.precision)
            + 0.5 * (settings.get("batch_size") != self.batch_size)
            + 0.5 * (settings.get("max_grad_norm") != self.max_grad_norm)
        )


def panels_of(summary: Summary, most: int = MAX_PANELS) -> tuple[list[Panel], int]:
    """Up to `most` panels, those nearest the answer, and the number that are left out."""
    groups = defaultdict(list)
    for entry in summary.region:
        named = tuple(entry.params.items()), tuple(entry.optimizer.items())
        key = named, entry.precision, entry.batch_size, entry.max_grad_norm
        groups[key].append(entry)
    rank = {named: position for position, named in enumerate(dict.fromkeys(k[0] for k in groups))}
    ordered = (groups[key] for key in sorted(groups, key=lambda group: rank[group[0]]))
    panels = [Panel.of(summary, vars(entries[0]), entries) for entries in ordered]
    focus = focus_of(summary) or {"params": panels[0].params}
    nearest = sorted(range(len(panels)), key=lambda index: panels[index].distance_to(focus))[:most]
    return [panels[index] for index in sorted(nearest)], len(panels) - len(nearest)
