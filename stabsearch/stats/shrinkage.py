"""The pull of weight decay, alike for every optimizer."""


def shrinkage(weight_decay: float, momentum: float, *, is_adaptive_penalty: bool) -> float:
    """The share by which a step at a rate of 1 shrinks the weights.

    Adam scales a penalty in the loss like any gradient, so even a small one acts in full.
    """
    return float(weight_decay > 0) if is_adaptive_penalty else weight_decay / (1 - momentum)
