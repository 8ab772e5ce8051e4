"""What costs memory, and is done only for a workload that has failed without it."""

import re
from dataclasses import dataclass

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.runners.factory.loading import Factory

_GRAPH_WAS_FREED = re.compile(r"backward through the graph a second time")
_TYPES_DIFFER = re.compile(
    r"(Runtime|Value|Type)Error.*(dtype|scalar type|type .* should be the same|must have the type)",
    re.I,
)


@dataclass
class Fallbacks:
    # A custom step's losses share a part of their graph.
    retain_graph: bool = False
    # The model cannot pass values between its frozen half-precision weights and its fp32 ones.
    widen_frozen: bool = False
    has_frozen_half: bool = False

    def adopt(self, result: TrialResult) -> bool:
        """Switch on a fallback that may cure this run. Returns whether there was one."""
        if result.outcome is not Outcome.ERROR or result.worker_lost:
            return False
        if not self.retain_graph and _GRAPH_WAS_FREED.search(result.message):
            self.retain_graph = True
        elif self.has_frozen_half and not self.widen_frozen and _TYPES_DIFFER.match(result.message):
            self.widen_frozen = True
        else:
            return False
        return True


_factory: Factory | None = None
_learnt: dict[object, Fallbacks] = {}


def fallbacks_for(factory: Factory, cell: Cell) -> Fallbacks:
    """What the factory has needed in this cell so far. A worker has one factory."""
    global _factory
    if factory is not _factory:
        _factory = factory
        _learnt.clear()
    return _learnt.setdefault((cell.precision, cell.params), Fallbacks())
