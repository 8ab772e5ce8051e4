"""Notice an average of the weights that the guard was not given, and so cannot put back.

Such a copy is any two tensors in the process that have the shapes of trained weights, and belong
neither to the job nor to an optimizer. They are only read: they may be another model's.
"""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from stabsearch.guard import ranks
from stabsearch.guard.model_state import HOST_COPIES, ModelState, is_readable
from stabsearch.instrument.stored_values import PLAIN_TYPES, fingerprint, stored_parts
from stabsearch.instrument.tensors import is_finite, map_tensors
from stabsearch.instrument.watcher import weights_of

_COPY = "a copy of the weights that the guard was not given"
_ADVICE = "Give it to the guard, as in averages=ema, so that it goes back with the model"
_SAMPLE = 4096
# A look walks every object in the process, so looks are at least this many steps apart.
_LOOK_STEPS = 25


class OutsideCopies:
    """Every rank must make the same calls, and hears of a copy that any rank has."""

    def __init__(self, models: ModelState, device: torch.device | None) -> None:
        self._models = models
        self._device = device

    def start(self, step: int) -> None:
        self._was_calm = True
        self._may_warn = True
        self._look(step)

    def see_step(self, step: int, *, is_calm: bool) -> None:
        """Look again as a calm ends: a copy that changes later takes in suspect weights."""
        if self._was_calm and not is_calm and step >= self._looked_at + _LOOK_STEPS:
            self._look(step)
        self._was_calm = is_calm

    def first_warning(self) -> str | None:
        """Return a warning if a copy has changed in training. Only the first call looks."""
        if not self._may_warn:
            return None
        self._may_warn = False
        if not ranks.on_any(self._have_moved(), self._device):
            return None
        return f"{_COPY} changes in training, so a break that reaches it stops the job. {_ADVICE}"

    def reached_by_the_break(self, *, is_sudden: bool) -> str | None:
        """Return the reason to give up, if a copy has taken in broken weights."""
        has_followed = not is_sudden and not self._was_calm and self._have_moved()
        # A new tensor may be this step's temporary, such as a gradient that was logged.
        is_reached = has_followed or self._are_spoilt(filter(self._is_lasting, self._find()))
        if not ranks.on_any(is_reached, self._device):
            return None
        return f"the break has reached {_COPY}. {_ADVICE}"

    def lasting_harm(self) -> str | None:
        """Return the reason to give up, if a copy is still not finite one step after a rewind."""
        if not ranks.on_any(self._are_spoilt(self._find()), self._device):
            return None
        return f"{_COPY} is not finite. {_ADVICE}"

    def _look(self, step: int) -> None:
        self._looked_at = step
        # Each tensor's fingerprint at the last look.
        self._seen = WeakIdKeyDictionary()
        for tensor in self._find():
            self._seen[tensor] = _sampled_fingerprint(tensor)

    def _have_moved(self) -> bool:
        """Return whether a copy has been updated in place since the last look."""
        seen = [each for each in self._seen if is_readable(each)]
        return self._is_a_copy(filter(self._has_changed, seen))

    def _are_spoilt(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether a copy among these has ceased to be finite since the last look."""
        return self._is_a_copy(t for t in tensors if self._has_changed(t) and not is_finite(t))

    def _is_lasting(self, tensor: Tensor) -> bool:
        return tensor in self._seen or type(tensor) is nn.Parameter

    def _is_a_copy(self, tensors: Iterable[Tensor]) -> bool:
        return len(list(tensors)) >= (2 if len(self._models.trained) > 1 else 1)

    def _has_changed(self, tensor: Tensor) -> bool:
        return bool(self._seen.get(tensor) != _sampled_fingerprint(tensor))

    def _find(self) -> list[Tensor]:
        objects = gc.get_objects()
        # By type alone: `isinstance` would wake lazy modules and proxies.
        kinds = {kind for kind in set(map(type, objects)) if Optimizer in kind.__mro__}
        kinds.update(PLAIN_TYPES)
        objects = [each for each in objects if type(each) in kinds]
        owned = _memory_of(self._owned(each for each in objects if isinstance(each, Optimizer)))
        shapes = {each.shape for each in self._models.trained}
        tensors = [each for each in objects if isinstance(each, Tensor) and each.is_leaf]
        tensors = [each for each in tensors if each not in HOST_COPIES and is_readable(each)]
        tensors = [each for each in tensors if each.is_floating_point() and each.shape in shapes]
        return [each for each in tensors if each.untyped_storage().data_ptr() not in owned]

    def _owned(self, optimizers: Iterable[Optimizer]) -> list[Tensor]:
        """Return the job's tensors, and those that any optimizer trains or keeps."""
        tensors = list(self._models.tensors.values())
        weights = list(self._models.weights.values())
        map_tensors(tensors.append, self._models.extra_states())
        for optimizer in optimizers:
            if "param_groups" in vars(optimizer):  # and not a wrapper, or one half built
                weights += weights_of(optimizer)
                map_tensors(tensors.append, list(optimizer.state.values()))
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        return tensors + weights + gradients


def _memory_of(tensors: Iterable[Tensor]) -> set[int]:
    parts = [part for tensor in tensors for part in stored_parts("", tensor).values()]
    parts = [part for part in parts if type(part) in PLAIN_TYPES and is_readable(part)]
    return {part.untyped_storage().data_ptr() for part in parts}


def _sampled_fingerprint(tensor: Tensor) -> int:
    """Checksum a sample: an average changes throughout, and a teacher may be large."""
    flat = tensor.detach().reshape(-1)
    return fingerprint(flat[:: 1 + len(flat) // _SAMPLE])
