"""Find which of the models' tensors change in training, and put them back.

A snapshot holds the trained weights, the small tensors, and whatever else has been seen to change.
Of the rest, such as LoRA's base, it holds fingerprints. One copy of those tensors, the originals,
is kept as far as there is room. So a snapshot is either restored exactly or known to be unusable.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from stabsearch.instrument.stored_values import fingerprint, stored_parts
from stabsearch.instrument.tensors import (
    holds_values,
    is_finite,
    is_packed,
    is_sharded,
    local_shard,
    map_tensors,
)
from stabsearch.instrument.watcher import named_parameters, weights_of

# Tensors on the host, in dicts and lists of plain values.
Contents = dict[str, Any]
# Every guard's copies, so that none is taken for an average of the user's.
HOST_COPIES = WeakIdKeyDictionary()
_SMALL = 2**16
_OUTSIDE = "optimizer parameter"


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a buffer, or a tensor that is only its attribute."""

    module: nn.Module
    key: str
    is_buffer: bool

    @property
    def is_persistent(self) -> bool:
        return self.is_buffer and self.key not in self.module._non_persistent_buffers_set


class ModelState:
    def __init__(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._models = models
        self._optimizers = optimizers
        self.weights: dict[str, Tensor] = {}
        # The weights that have ever been trained. A GAN's are frozen and unfrozen at every step.
        self._trained: set[str] = set()
        self._changed: set[str] = set()
        self._fingerprints: dict[str, int] = {}
        self._is_surveyed = False
        self._originals: dict[str, Tensor] = {}
        self._before_training: dict[str, Tensor] = {}
        self._find_tensors()
        # The first batch goes through the model before the first snapshot, and may spoil these.
        statistics = {name: each for name, each in self.held.items() if name in self._slots}
        self._unspoilt = map_tensors(
            host_copy, {"tensors": statistics, "extra": self.extra_states()}
        )

    @property
    def held(self) -> dict[str, Tensor]:
        """The tensors that a snapshot copies."""
        return {name: each for name, each in self.tensors.items() if name not in self._still}

    @property
    def trained(self) -> list[Tensor]:
        return [each for name, each in self.tensors.items() if name in self._trained]

    def with_extra_state(self) -> dict[str, nn.Module]:
        return {
            name: module
            for name, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }

    def extra_states(self) -> dict[str, Any]:
        return {name: each.get_extra_state() for name, each in self.with_extra_state().items()}

    def survey(self) -> None:
        """Find the tensors afresh, and hold from now on those that have changed."""
        self._find_tensors()
        now = {name: fingerprint(self.tensors[name]) for name in self._still}
        changed = {name for name in now if now[name] != self._fingerprints.get(name, now[name])}
        if self._is_surveyed:  # a cache that has appeared since the start has no original
            changed |= (self._still & self._slots.keys()) - self._fingerprints.keys()
        self._is_surveyed = True
        self._changed |= changed
        self._still -= changed
        self._fingerprints = now

    def contents(self) -> Contents:
        """Return the models' part of a snapshot, not yet copied. Call `survey` first."""
        contents = {
            "tensors": self.held,
            "extra": self.extra_states(),
            "fingerprints": {name: self._fingerprints[name] for name in self._still},
        }
        for part, earlier in self._unspoilt.items():
            for name in earlier.keys() & contents[part].keys():
                if not _is_all_finite(contents[part][name]):
                    contents[part][name] = earlier[name]
        self._unspoilt = {}
        return contents

    def keep_originals(self, room: float) -> None:
        """Copy tensors that snapshots leave out, up to `room` bytes. Likely averages come first."""
        shapes = {each.shape for each in self.trained}
        still = {name: each for name, each in self.tensors.items() if name in self._still}
        self._originals = {}
        for name in sorted(still, key=lambda n: (still[n].shape not in shapes, size_of(still[n]))):
            room -= size_of(still[name])
            if room < 0:
                return
            self._originals[name] = host_copy(still[name])

    def limit_originals(self, room: float) -> None:
        size = sum(map(size_of, self._originals.values()))
        while self._originals and size > room:
            size -= size_of(self._originals.popitem()[1])

    def keep_newly_trained(self) -> None:
        """Copy the weights that were frozen until now, or are new, before their first update."""
        self._find_weights()
        earlier = set(self._trained)
        self._note_trained()
        if self._trained != earlier:
            self._find_tensors()
            for name in (self._trained - earlier) & self.tensors.keys():
                self._before_training[name] = host_copy(self.tensors[name])

    def first_lost(self, contents: Contents) -> str | None:
        """Name a tensor that this snapshot cannot put back. Call `survey` first."""
        for name, tensor in self.tensors.items():
            if self._is_unchanged(name, contents):
                continue
            saved = self._saved(name, contents)
            if name in self._slots:  # a buffer may have been made, or resized, since then
                is_lost = saved is None and name in contents.get("fingerprints", {})
            elif saved is None:
                is_lost = name in self._trained or "fingerprints" in contents
            else:
                is_lost = saved.shape != tensor.shape
            if is_lost:
                return name
        return None

    def restore(self, contents: Contents) -> None:
        """Put back the tensors. Call `survey` first."""
        # An average may have come to share a trained weight's memory, so those are written later.
        for name in sorted(self.tensors, key=lambda n: (n in self._slots, n in self._trained)):
            if self._is_unchanged(name, contents):
                continue
            saved = self._saved(name, contents)
            if saved is not None:
                self._put_back(name, saved)
        for weight in self.weights.values():
            if weight.is_leaf and weight.grad is not None:
                local_shard(weight.grad).zero_()

    def _put_back(self, name: str, saved: Tensor) -> None:
        tensor = self.tensors[name]
        slot = self._slots.get(name)
        fits = saved.shape == tensor.shape
        if slot and fits and fingerprint(saved) == fingerprint(tensor):
            return
        if slot is None or (fits and slot.is_buffer):
            with torch.inference_mode(tensor.is_inference()):
                local_shard(tensor).copy_(saved)
        elif fits or slot.is_persistent or not is_finite(tensor):  # and not a cache that has grown
            # Not in place: an attribute may be a view of the user's data.
            setattr(slot.module, slot.key, saved.to(tensor.device, copy=True))

    def _is_unchanged(self, name: str, contents: Contents) -> bool:
        then = contents.get("fingerprints", {}).get(name)
        return then is not None and then == self._fingerprints.get(name)

    def _saved(self, name: str, contents: Contents) -> Tensor | None:
        """Return the values that a tensor had in a snapshot, if they are known."""
        saved: Tensor | None = contents["tensors"].get(name)
        if saved is not None:
            return saved
        then = contents.get("fingerprints", {}).get(name)
        for copies in (self._before_training, self._originals):
            if name in copies and then in (None, fingerprint(copies[name])):
                return copies[name]
        return None

    def _find_weights(self) -> None:
        """Add new weights, and those that have replaced others. Each keeps its first name."""
        known = set(self.weights.values())
        for name, weight in named_parameters(self._models, []).items():
            # After an evaluation, `fully_shard` leaves gathered copies in the shards' places.
            if weight not in known and not (
                name in self.weights and is_sharded(self.weights[name])
            ):
                self.weights[name] = weight
        known = set(self.weights.values())
        count = sum(name.startswith(_OUTSIDE) for name in self.weights)
        for optimizer in self._optimizers:
            for weight in weights_of(optimizer):
                if weight not in known:
                    known.add(weight)
                    self.weights[f"{_OUTSIDE} {count}"] = weight
                    count += 1

    def _note_trained(self) -> None:
        for name, weight in self.weights.items():
            if weight.requires_grad:
                self._trained.update(stored_parts(name, weight))

    def _find_tensors(self) -> None:
        self._find_weights()
        self._note_trained()
        tensors: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            tensors |= stored_parts(name, weight)
        self._modules: dict[str, nn.Module] = {
            path: module
            for number, model in enumerate(self._models)
            for path, module in model.named_modules(None, f"buffers[{number}]")
        }
        self._slots: dict[str, _Slot] = {}
        always_held = self._trained | self._changed
        seen = set(self.weights.values())
        for path, module in self._modules.items():
            for key, tensor in _tensors_of(module).items():
                if tensor in seen:
                    continue
                seen.add(tensor)
                name = f"{path}.{key}"
                is_buffer = key in module._buffers
                parts = stored_parts(name, tensor)
                tensors |= parts
                if parts.get(name) is tensor and holds_values(tensor):
                    self._slots[name] = _Slot(module, key, is_buffer)
                    if tensor.numel() <= _SMALL or (is_buffer and not is_packed(tensor)):
                        always_held.add(name)
        self.tensors = {name: each for name, each in tensors.items() if holds_values(each)}
        self._still = self.tensors.keys() - always_held


def host_copy(tensor: Tensor) -> Tensor:
    made = local_shard(tensor).to("cpu", copy=True)
    HOST_COPIES[made] = None
    return made


def size_of(tensor: Tensor) -> int:
    return local_shard(tensor).numel() * tensor.element_size()


def is_readable(tensor: Tensor) -> bool:
    """Whether a plain tensor has dense values of its own. FSDP frees the memory under its views."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return its own buffers, and its attributes that are tensors outside autograd."""
    tensors = {key: each for key, each in module._buffers.items() if each is not None}
    for key, value in vars(module).items():
        if type(value) is Tensor and not value.requires_grad and is_readable(value):
            tensors[key] = value
    return tensors


def _is_all_finite(state: Any) -> bool:
    verdicts: list[bool] = []

    def see_number(value: Any) -> None:
        verdicts.append(not isinstance(value, float) or math.isfinite(value))

    map_tensors(lambda tensor: verdicts.append(is_finite(tensor)), state, see_number)
    return all(verdicts)
