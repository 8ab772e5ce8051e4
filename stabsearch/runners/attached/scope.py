"""Run one step of a loop that is not ours inside a context manager."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.passes import before_next_training_pass


class StepScope:
    """Spans a step from its first pass to its update, so that no hook is on a saved model."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.is_armed = False

    def open_at_next_pass(
        self, around: Callable[[Any], AbstractContextManager[Any]], *, eager: bool
    ) -> None:
        """`around` is given the inputs of the next forward pass that has gradients on."""

        def enter(inputs: Any) -> None:
            self._stack.enter_context(around(inputs))

        if eager:
            self._stack.enter_context(uncompiled())
        self._stack.enter_context(before_next_training_pass(enter))
        self.is_armed = True

    def close(self) -> None:
        if self.is_armed:
            self.is_armed = False
            self._stack.close()
