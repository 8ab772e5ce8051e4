"""Follow a forward pass from module to module."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

# Given the module's name, the module, its inputs and, on leaving, its output.
Hook = Callable[..., None]


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled code eagerly. A compiled graph would skip a hook, or be compiled again."""
    stance = getattr(torch.compiler, "set_stance", None)  # from torch 2.6
    return stance("force_eager") if stance else nullcontext()


def anything_is_compiled() -> bool:
    """Whether torch has compiled anything. A new hook could then cost minutes of compiling."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("calls_captured"))


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. A hook must then read nothing from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def hooked(model: nn.Module, on_entering: Hook, on_leaving: Hook) -> Iterator[None]:
    with uncompiled(), ExitStack() as stack:
        for name, module in model.named_modules():
            with suppress(RuntimeError):  # scripted modules take no hooks
                stack.enter_context(module.register_forward_pre_hook(partial(on_entering, name)))
                leaving = partial(on_leaving, name)
                stack.enter_context(module.register_forward_hook(leaving, always_call=True))
        yield
