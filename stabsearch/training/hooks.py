"""Follow a forward pass from module to module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from torch import nn

# Given the module's name, the module, its inputs and, on leaving, its output.
Hook = Callable[..., None]


@contextmanager
def hooked(model: nn.Module, on_entering: Hook, on_leaving: Hook) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in model.named_modules():
            with suppress(RuntimeError):  # scripted modules take no hooks
                stack.enter_context(module.register_forward_pre_hook(partial(on_entering, name)))
                leaving = partial(on_leaving, name)
                stack.enter_context(module.register_forward_hook(leaving, always_call=True))
        yield
