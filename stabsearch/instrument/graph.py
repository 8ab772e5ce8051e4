"""Walk autograd's graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def graph_of(tensors: Iterable[Tensor]) -> set[Any]:
    """The nodes that a backward pass from these tensors would reach."""
    return nodes_under(tensor.grad_fn for tensor in tensors)


def nodes_under(tops: Iterable[Any]) -> set[Any]:
    nodes: set[Any] = set()
    waiting = list(tops)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += inputs_of(node)
    return nodes


def inputs_of(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def kind_of(node: Any) -> str:
    """The operation that a node differentiates, such as "Mul"."""
    return str(node.name().partition("Backward")[0])
