"""What a replay notes before its first update."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.core.worker_reports import Replay
from stabsearch.instrument import ranks
from stabsearch.instrument.tensors import extremes, is_checkable


def replay_of(optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> Replay:
    sizes = {
        name: float(extremes(weight).abs().max())
        for name, weight in parameters.items()
        if is_checkable(weight)
    }
    largest = max(sizes.items(), key=itemgetter(1), default=("", 0.0))
    eps = optimizers[0].param_groups[0].get("eps")
    return Replay(
        carries_state=any(optimizer.state for optimizer in optimizers),
        largest_weight=max(ranks.gather(largest), key=itemgetter(1)),
        eps=eps if isinstance(eps, float) else None,
    )
