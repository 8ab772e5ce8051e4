"""Find a NaN loss in a script's own variables.

A script that skips such a loss, or leaves its loop at one, never calls `backward` on it. So all
that the tap sees is a script that ends early.
"""

import sys
import traceback
from types import FrameType

from torch import Tensor

from stabsearch.instrument.tensors import is_finite


class LoopVariables:
    def __init__(self) -> None:
        self._frames: list[FrameType] = []

    def see_step(self, step: int) -> None:
        """Find the loop's frames, which are those that the first two steps share."""
        if step <= 2:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            self._frames = [each for each in frames if step == 1 or each in self._frames]

    def hold_a_bad_loss(self) -> bool:
        values = [value for frame in self._frames for value in frame.f_locals.values()]
        # By type alone: `isinstance` would wake lazy modules and proxies.
        losses = (v for v in values if type(v) is Tensor and v.numel() == 1 and v.grad_fn)
        return not all(is_finite(loss.detach()) for loss in losses)
