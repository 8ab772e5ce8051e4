"""Follow the gradient from the loss's terms to the weights, and from there to the update."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stabsearch.instrument import ranks
from stabsearch.instrument.objective import inputs_of, kind_of
from stabsearch.instrument.tensors import local_shard, nodes_under
from stabsearch.instrument.watcher import weights_of

# A gradient that is this share of another, or less, is what rounding left of one that cancels.
CANCELLED = 1e-4
# A term with none of these in its graph is a penalty on the weights alone.
_LAYERS = {"Addmm", "Mm", "Bmm", "Linear", "Convolution"}


class UpdateWatcher:
    """Finds the optimizers whose gradients are computed, and are gone by their step."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._given: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        self._kept: set[Optimizer] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
                    continue  # a wrapper that takes no hooks
                # A closure computes them inside the step, and an optimizer may clear them there.
                stack.enter_context(optimizer.register_step_pre_hook(self._see_update))
                stack.enter_context(optimizer.register_step_post_hook(self._see_update))
                for weight in weights_of(optimizer):
                    if weight.requires_grad and not is_lazy(weight):
                        hook = weight.register_hook(partial(self._see_gradient, optimizer))
                        stack.enter_context(hook)
            yield

    def starved(self) -> list[Optimizer]:
        def on_any_rank(seen: set[Optimizer], optimizer: Optimizer) -> bool:
            return any(ranks.gather(optimizer in seen))

        return [
            each
            for each in self._optimizers
            if on_any_rank(self._given & self._stepped, each) and not on_any_rank(self._kept, each)
        ]

    def _see_gradient(self, optimizer: Optimizer, gradient: Tensor | None) -> None:
        if optimizer not in self._given and not _is_zero(gradient):
            self._given.add(optimizer)

    def _see_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(optimizer)
        if not all(_is_zero(weight.grad) for weight in weights_of(optimizer)):
            self._kept.add(optimizer)


def _is_zero(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    return not (gradient._values() if gradient.is_sparse else local_shard(gradient)).any()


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
    inputs = list(inputs_of(node))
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
