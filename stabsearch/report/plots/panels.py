"""Group the region's cells that differ only in their warmup, and choose among many groups."""

from collections import defaultdict
from dataclasses import dataclass, replace

from stabsearch.core.settings import Cell
from stabsearch.core.summary import RegionEntry, Summary
from stabsearch.report.focus import cell_in_focus
from stabsearch.report.wording import subject

MAX_PANELS = 24


@dataclass(frozen=True)
class Panel:
    title: str
    # What its cells share. The warmup of this one is 0.
    cell: Cell
    entries: list[RegionEntry]

    def holds(self, cell: Cell) -> bool:
        return _without_warmup(cell) == self.cell


def panel_of(summary: Summary, cell: Cell, entries: list[RegionEntry]) -> Panel:
    shared = {name: value for name, value in cell.to_dict().items() if name != "warmup_steps"}
    return Panel(subject(summary, shared), _without_warmup(cell), entries)


def panels_of(summary: Summary, most: int = MAX_PANELS) -> tuple[list[Panel], int]:
    """Up to `most` panels, those nearest the answer, and the number that are left out."""
    groups = defaultdict(list)
    for entry in summary.region:
        groups[_without_warmup(entry.cell)].append(entry)
    focus = _without_warmup(cell_in_focus(summary)).axes().items()
    nearest = set(sorted(groups, key=lambda cell: len(cell.axes().items() ^ focus))[:most])
    panels = [panel_of(summary, cell, groups[cell]) for cell in groups if cell in nearest]
    return panels, len(groups) - len(panels)


def _without_warmup(cell: Cell) -> Cell:
    return replace(cell, warmup_steps=0)
