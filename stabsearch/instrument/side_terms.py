"""Find the weights that only a loss's side terms train, such as a router's balancing loss."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stabsearch.instrument.graph import inputs_of, kind_of, nodes_under

# A gradient that is this share of another, or less, is what rounding left of one that cancels.
CANCELLED = 1e-4
# A term with none of these in its graph is a penalty on the weights alone.
_LAYERS = {"Addmm", "Mm", "Bmm", "Linear", "Convolution"}


def reached_only_by_side_terms(loss: Tensor, names: Mapping[Tensor, str]) -> list[str]:
    """Weights whose gradient from the loss's main term cancels, so that the others train them.

    The main term is the one with the largest graph. It takes two more backward passes, before the
    loss's own.
    """
    terms = {term: nodes_under([term]) for term in _terms(loss.grad_fn)}
    if len(terms) < 2 or (dist.is_available() and dist.is_initialized()):
        return []
    main = max(terms, key=lambda term: len(terms[term]))
    sides = [t for t in terms if t not in terms[main] and _LAYERS & set(map(kind_of, terms[t]))]
    leaves = {node.variable for node in terms[main] if hasattr(node, "variable")}
    weights = [weight for weight in names if weight in leaves]
    if not (sides and weights):
        return []
    try:
        own = _gradient_norms(loss, weights, without=[t for t in terms if t not in terms[main]])
        others = _gradient_norms(loss, weights, without=[t for t in terms if t not in sides])
    except RuntimeError:  # a re-entrant checkpoint, for one, allows no such pass
        return []
    if not all(map(math.isfinite, [*own, *others])):
        return []
    starved = {
        w for w, mine, theirs in zip(weights, own, others, strict=True) if mine < CANCELLED * theirs
    }
    # A layer that starts at zero holds the gradient back from all before it, for a few steps.
    rest = [mine for weight, mine in zip(weights, own, strict=True) if weight not in starved]
    if not rest or sorted(rest)[len(rest) // 4] < CANCELLED * max(rest):
        return []
    return [name for weight, name in names.items() if weight in starved]


def _terms(node: Any) -> list[Any]:
    """The nodes that are scaled and added up to give this one."""
    if node is None:
        return []
    inputs = inputs_of(node)
    kind = kind_of(node)
    if kind in ("Add", "Sub") or (kind in ("Mul", "Div", "ToCopy") and len(inputs) == 1):
        return [term for each in inputs for term in _terms(each)]
    return [node]


def _gradient_norms(loss: Tensor, weights: list[Tensor], without: list[Any]) -> list[float]:
    def silence(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else torch.zeros_like(each) for each in gradients)

    with ExitStack() as stack:
        for node in without:
            stack.enter_context(node.register_prehook(silence))
        gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    return [0.0 if each is None else float(each.float().norm()) for each in gradients]
