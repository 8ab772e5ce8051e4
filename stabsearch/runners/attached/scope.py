"""Run one step of a loop that is not ours inside a context manager."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.passes import intercepted


class StepScope:
    """It opens late and closes at the update, so that no hook is on a model that is being saved."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.is_armed = False

    def open_at_next_pass(
        self, around: Callable[[Any], AbstractContextManager[Any]], *, eager: bool
    ) -> None:
        """`around` is given the inputs of the next forward pass that has gradients on."""
        waiting = ExitStack()

        def enter(module: nn.Module, run: Callable[[], Any], inputs: Any) -> Any:
            if torch.is_grad_enabled():
                waiting.close()
                self._stack.enter_context(around(inputs))
            return run()

        if eager:
            self._stack.enter_context(uncompiled())
        waiting.enter_context(intercepted(enter))
        self._stack.enter_context(waiting)
        self.is_armed = True

    def close(self) -> None:
        if self.is_armed:
            self.is_armed = False
            self._stack.close()
