"""A strategy that tells a LightningModule of the trial's device and ranks, and starts nothing."""

import functools
from typing import Any

from stabsearch.runners.factory.workload import TrialContext


def strategy_for(pl: Any, trial: TrialContext) -> Any:
    if trial.world_size == 1:
        return pl.strategies.SingleDeviceStrategy(trial.device)
    strategy = _among_ranks(pl)(parallel_devices=[trial.device])
    strategy.trial = trial
    return strategy


@functools.cache
def _among_ranks(pl: Any) -> Any:
    class AmongRanks(pl.strategies.DDPStrategy):  # type: ignore[misc]
        """It keeps DDP's `all_gather`, `reduce` and `broadcast`. The trial averages gradients."""

        trial: TrialContext
        root_device = property(lambda self: self.trial.device)
        global_rank = property(lambda self: self.trial.rank)
        world_size = property(lambda self: self.trial.world_size)

        def _configure_launcher(self) -> None:
            pass

    return AmongRanks
