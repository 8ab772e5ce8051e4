"""Notice an average of the weights that the guard was not given, and so cannot put back.

Such a copy is any two tensors in the process that have the shapes of trained weights, and belong
neither to the job nor to an optimizer. They are only read: they may be another model's.
"""

import gc
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from stabsearch.guard.model_state import HOST_COPIES, ModelState, is_readable
from stabsearch.instrument.stored_values import PLAIN_TYPES, fingerprint, stored_parts
from stabsearch.instrument.tensors import is_finite, map_tensors
from stabsearch.instrument.watcher import weights_of

ADVICE = "Give it to the guard, as in averages=ema, so that it goes back with the model"
_SAMPLE = 4096


class OutsideCopies:
    def __init__(self, models: ModelState) -> None:
        self._models = models
        # Each tensor's fingerprint at the last look.
        self._seen = WeakIdKeyDictionary()

    def look(self) -> None:
        self._seen = WeakIdKeyDictionary()
        for tensor in self._find():
            self._seen[tensor] = _sampled_fingerprint(tensor)

    def have_moved(self) -> bool:
        """Whether a copy has been updated in place since the last look."""
        seen = [each for each in self._seen if is_readable(each)]
        return self._is_a_copy(filter(self._has_changed, seen))

    def are_spoilt(self, *, only_lasting: bool) -> bool:
        """Whether a copy has ceased to be finite since the last look.

        New tensors may be this step's temporaries, such as gradients that were logged.
        `only_lasting` leaves them out, unless they are a module's weights.
        """
        found = self._find()
        if only_lasting:
            found = [each for each in found if each in self._seen or type(each) is nn.Parameter]
        return self._is_a_copy(t for t in found if self._has_changed(t) and not is_finite(t))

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
    """An average changes throughout, and a teacher on the host may be too large to read."""
    flat = tensor.detach().reshape(-1)
    return fingerprint(flat[:: 1 + len(flat) // _SAMPLE])
