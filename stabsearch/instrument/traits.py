"""Describe a model and its optimizers, for the report and the forecast of the best rate."""

from collections.abc import Iterable

import torch

from stabsearch.core.worker_reports import OptimizerReport
from stabsearch.hook.optimizer import Overrides
from stabsearch.instrument.tensors import holds_values, is_checkable, local_shard
from stabsearch.stats.shrinkage import shrinkage


def parameter_count(weights: Iterable[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights if holds_values(weight))


def optimizer_report(
    optimizers: Iterable[torch.optim.Optimizer], options: list[str], overrides: Overrides
) -> OptimizerReport:
    return OptimizerReport(
        classes=list(dict.fromkeys(type(each).__name__ for each in optimizers)),
        options=options,
        rewritten=sorted(overrides.rewritten),
    )


def is_normalised(model: torch.nn.Module) -> bool:
    return any("Norm" in type(each).__name__ for each in model.modules())


def is_pretrained(model: torch.nn.Module) -> bool:
    """Whether most normalisation layers have uneven gains. A new layer's are all equal."""
    gains = [
        local_shard(weight).detach()
        for name, weight in model.named_parameters()
        if name.endswith("weight") and is_checkable(weight) and weight.dim() == 1
    ]
    return 2 * sum(bool((each != each[:1]).any()) for each in gains) > len(gains)


def shrinkage_of(optimizer: torch.optim.Optimizer) -> float:
    group = max(optimizer.param_groups, key=lambda each: float(each.get("weight_decay") or 0))
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    is_penalty = type(optimizer) is torch.optim.Adam and not group.get("decoupled_weight_decay")
    momentum = min(float(group["momentum"]), 0.999) if is_sgd else 0.0
    return shrinkage(
        float(group.get("weight_decay") or 0), momentum, is_adaptive_penalty=is_penalty
    )
