"""Notice targets and predictions that lie outside their loss's domain. Torch checks neither."""

import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from stabsearch.core.worker_reports import BadTarget
from stabsearch.instrument.graph import kind_of
from stabsearch.instrument.sources import users_line

# Resizing a mask overshoots a little.
SLACK = 0.25
_UNIT = ("[0, 1]", 0.0, 1.0)
_POSITIVE = ("[0, inf)", 0.0, torch.inf)
_RANGES = {
    F.binary_cross_entropy_with_logits: _UNIT,
    F.multilabel_soft_margin_loss: _UNIT,
    F.cross_entropy: _POSITIVE,
    F.poisson_nll_loss: _POSITIVE,
}
# These take 1 and -1, and learn nothing from a 0. Each with the position of its target.
_SIGNED = {
    F.soft_margin_loss: 1,
    F.hinge_embedding_loss: 1,
    F.cosine_embedding_loss: 2,
    F.margin_ranking_loss: 2,
}
# These apply a softmax or a sigmoid themselves.
_SQUASHES = {F.cross_entropy: "Softmax", F.binary_cross_entropy_with_logits: "Sigmoid"}
_RESHAPES = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Permute",
    "Clone",
    "ToCopy",
)


class TargetWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: BadTarget | None = None
        self.squashed_twice: tuple[str, str | None] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _RANGES or func in _SIGNED) and args and args[0].requires_grad:
            if func in _SQUASHES and _made_by(args[0]) == _SQUASHES[func]:
                self.squashed_twice = func.__name__, users_line(traceback.extract_stack())
            position = _SIGNED.get(func, 1)
            target = args[position] if len(args) > position else kwargs["target"]
            if func in _SIGNED:
                if set(target.unique().tolist()) == {0, 1}:
                    self.found = _described(func, "{-1, 1}", target)
            elif target.shape == args[0].shape:  # or they are class indices, which torch checks
                args = (self._watched(func, args[0], target.detach()), *args[1:])
        return func(*args, **kwargs)

    def _watched(self, func: Any, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Note bad targets that get a gradient. Others, such as -100, often mean "ignore"."""
        domain, low, high = _RANGES[func]
        outside = (target < low - SLACK) | (target > high + SLACK)
        if not outside.any():
            return prediction
        found = _described(func, domain, target)
        alias = prediction.view_as(prediction)

        def note(gradient: torch.Tensor) -> None:
            if gradient[outside].any():
                self.found = found

        alias.register_hook(note)
        return alias


def _made_by(tensor: torch.Tensor) -> str | None:
    """The last operation that changed its values."""
    node: Any = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return None if node is None else kind_of(node)


def _described(func: Any, domain: str, target: torch.Tensor) -> BadTarget:
    return BadTarget(
        loss=func.__name__,
        domain=domain,
        low=float(target.min()),
        high=float(target.max()),
        source=users_line(traceback.extract_stack()),
    )
