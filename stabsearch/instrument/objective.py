"""Recognise a policy gradient, whose loss is only a device for getting a gradient.

Such a loss is a sum of log-probabilities, and either of two things gives it away. They are weighted
with both signs, as advantages do. Or they are of what the model itself has just drawn at random.
"""

from collections.abc import Iterable
from contextlib import suppress
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stabsearch.instrument.graph import inputs_of, kind_of
from stabsearch.instrument.tape import is_in_place

# What may lie between the loss and its log-probabilities. PPO clips a ratio of them.
_PASSED = {
    *("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Mean", "Sum", "Dot", "Exp"),
    *("Clamp", "Minimum", "Maximum", "Min", "Max", "Where", "MaskedFill"),
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "T", "Transpose"),
    *("Permute", "Clone", "ToCopy", "Cat", "Stack", "Slice", "Select", "Unbind", "Alias"),
    *("Gather", "Index", "NllLoss", "NllLoss2D"),
}
_PICKS = {"Gather", "Index", "NllLoss", "NllLoss2D"}
# A Gaussian's is a square.
_LOG_PROBABILITIES = {
    *("LogSoftmax", "Log", "Logsumexp", "LogSigmoid", "Pow"),
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"),
}
_RANDOM = {
    *("multinomial", "bernoulli", "normal", "poisson", "gumbel_softmax"),
    *("rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "exponential_"),
}
# These take only the shape or the type of their first tensor.
_BLANK = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")


class _Source(Flag):
    NONE = 0
    MODEL = auto()
    CHANCE = auto()
    DRAWN = MODEL | CHANCE


class ObjectiveWatcher(TorchFunctionMode):
    """As a mode it follows the model's draws, and sees each loss. `see_loss` also works alone."""

    def __init__(self) -> None:
        super().__init__()
        self.is_surrogate = False
        self._sources = WeakIdKeyDictionary()
        # The nodes of the graph that were given a draw, or something computed from one.
        self._given_a_draw: set[Any] = set()

    def see_loss(self, loss: Tensor) -> None:
        """Examine a loss. Call it before the backward pass, which frees its terms' weights."""
        waiting = [(loss.grad_fn, False)]
        seen = set()
        while waiting and not self.is_surrogate:
            node, is_scored = entry = waiting.pop()
            if node is None or entry in seen:
                continue
            seen.add(entry)
            kind = kind_of(node)
            if is_scored and _is_log_probability(node):
                self.is_surrogate = True
            elif kind in _PASSED:
                is_scored = is_scored or self._scores(node)
                waiting += [(each, is_scored) for each in _linear_inputs(node)]

    def _scores(self, node: Any) -> bool:
        kind = kind_of(node)
        if node in self._given_a_draw and (kind == "Mul" or kind in _PICKS):
            return True
        return kind in ("Mul", "Dot") and _has_weights_of_both_signs(node)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._given_a_draw.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "backward" and isinstance(args[0], Tensor):
            self.see_loss(args[0])
        result = func(*args, **kwargs)
        made = _tensors(args[:1] if is_in_place(func) else result)
        if made:
            self._follow(name, _tensors((args, kwargs)), made)
        return result

    def _follow(self, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        if name.endswith(_BLANK):
            given = []
        elif name == "to" or name.endswith("_as"):
            given = given[:1]
        source = _Source.NONE
        for tensor in given:
            source |= self._source_of(tensor)
        if name in _RANDOM:
            source |= _Source.CHANCE
        elif any(map(_is_a_layers_weight, given)):
            source &= ~_Source.CHANCE  # noise that has been through a layer is only an input
        has_draw = any(not t.requires_grad and self._source_of(t) == _Source.DRAWN for t in given)
        for tensor in made:
            self._sources[tensor] = source
            if has_draw and tensor.grad_fn is not None:
                self._given_a_draw.add(tensor.grad_fn)

    def _source_of(self, tensor: Tensor) -> _Source:
        if isinstance(tensor, nn.Parameter):
            return _Source.MODEL if tensor.requires_grad else _Source.NONE
        source: _Source = self._sources.get(tensor, _Source.NONE)
        return source


def _is_a_layers_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not is_lazy(tensor) and tensor.dim() > 1


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _linear_inputs(node: Any) -> Iterable[Any]:
    """A node's inputs, but not a divisor, nor two factors that both have a gradient."""
    kind = kind_of(node)
    inputs = inputs_of(node)
    if kind == "Div":
        return [node.next_functions[0][0]]
    return [] if kind in ("Mul", "Dot") and len(inputs) > 1 else inputs


def _is_log_probability(node: Any) -> bool:
    """Whether the node is a log-probability.

    A chosen action's probability counts too, since a ratio may be taken without logarithms.
    """
    kind = kind_of(node)
    is_picked = kind in _PICKS and any(kind_of(each) == "Softmax" for each in inputs_of(node))
    return is_picked or kind in _LOG_PROBABILITIES


def _has_weights_of_both_signs(node: Any) -> bool:
    """Whether a product's constant factor, which is the only one it saves, has both signs."""
    if len(inputs_of(node)) > 1:
        return False
    for name in ("_saved_self", "_saved_other", "_saved_tensor"):
        with suppress(AttributeError, RuntimeError):
            weights = getattr(node, name)
            if isinstance(weights, Tensor) and weights.numel() > 1:
                return bool(weights.min() < 0 < weights.max())
    return False
