"""Find the training settings that stay stable, before the long job starts."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabsearch.api import check, compare, diagnose, from_study, load, rescue, search
    from stabsearch.core.errors import StabsearchError
    from stabsearch.guard.guard import Guard, TrainingBroke
    from stabsearch.integrations.huggingface.adapter import from_trainer
    from stabsearch.integrations.lightning.adapter import from_lightning
    from stabsearch.integrations.optuna.pruner import DivergencePruner
    from stabsearch.integrations.optuna.sampler import StabilitySampler
    from stabsearch.integrations.tune import StabilitySearcher
    from stabsearch.launch import train
    from stabsearch.result import Result
    from stabsearch.runners.factory.cache import cached
    from stabsearch.runners.factory.workload import TrialContext, Workload

__version__ = "0.3.0"
__all__ = [
    "DivergencePruner",
    "Guard",
    "Result",
    "StabilitySampler",
    "StabilitySearcher",
    "StabsearchError",
    "TrainingBroke",
    "TrialContext",
    "Workload",
    "cached",
    "check",
    "compare",
    "diagnose",
    "from_lightning",
    "from_study",
    "from_trainer",
    "load",
    "rescue",
    "search",
    "train",
]

# Imported on first use: `--help` must be quick, and workers need neither Optuna nor pandas.
_HOMES = {
    "Guard": "guard.guard",
    "TrainingBroke": "guard.guard",
    "from_lightning": "integrations.lightning.adapter",
    "from_trainer": "integrations.huggingface.adapter",
    "DivergencePruner": "integrations.optuna.pruner",
    "StabilitySampler": "integrations.optuna.sampler",
    "StabilitySearcher": "integrations.tune",
    "Result": "result",
    "StabsearchError": "core.errors",
    "TrialContext": "runners.factory.workload",
    "Workload": "runners.factory.workload",
    "cached": "runners.factory.cache",
    "check": "api",
    "compare": "api",
    "diagnose": "api",
    "from_study": "api",
    "load": "api",
    "rescue": "api",
    "search": "api",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stabsearch' has no attribute {name!r}")
    # Importing Optuna in a notebook warns of a widget that our progress bar does not use.
    warnings.filterwarnings("ignore", "IProgress not found")
    globals()[name] = getattr(import_module(f"stabsearch.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
