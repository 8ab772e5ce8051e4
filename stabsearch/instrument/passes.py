"""Step in at each forward pass of a loop that is not ours."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stabsearch.instrument.tensors import named_tensors

# Given the module, a function that runs its pass, and its inputs.
Handler = Callable[[nn.Module, Callable[[], Any], Any], Any]


@contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Each outermost call of a module with weights goes to `handler`, which gives its output."""
    original: Any = nn.Module._call_impl
    thread = threading.get_ident()
    is_inside = False

    def _call_impl(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or torch.compiler.is_compiling() or not _is_a_model(module, thread):
            return original(module, *args, **kwargs)
        is_inside = True
        try:
            inputs = [*args, kwargs] if kwargs else args
            return handler(module, lambda: original(module, *args, **kwargs), inputs)
        finally:
            is_inside = False

    nn.Module._call_impl = _call_impl  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Module._call_impl = original  # type: ignore[method-assign]


@contextmanager
def before_next_training_pass(call: Callable[[Any], object]) -> Iterator[None]:
    """Give `call` the inputs of the next forward pass that has gradients on, and of no other."""
    with ExitStack() as waiting:

        def handle(module: nn.Module, run: Callable[[], Any], inputs: Any) -> Any:
            if torch.is_grad_enabled():
                waiting.close()
                call(inputs)
            return run()

        waiting.enter_context(intercepted(handle))
        yield


def _is_a_model(module: nn.Module, thread: int) -> bool:
    """Whether it is no transform of the data, nor DDP's wrapper, which all ranks run alike."""
    if threading.get_ident() != thread or isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    return next(module.parameters(), None) is not None


def batch_size_of(inputs: Any) -> int:
    return next((len(tensor) for _, tensor in named_tensors(inputs) if tensor.dim()), 1)
