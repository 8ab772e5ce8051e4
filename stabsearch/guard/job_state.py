"""Copy all that training changes off the device, and put it back in place."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.guard.rates import position_of
from stabsearch.training.tensors import holds_values, is_packed, local_shard, map_tensors
from stabsearch.training.watcher import named_parameters

# Tensors on the host, in dicts and lists of plain values.
Contents = dict[str, Any]
_IS_TRAINED = attrgetter("requires_grad")


class JobState:
    """Under `fully_shard`, each rank copies its own shards."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        scaler: Any,
    ) -> None:
        self._models, self._optimizers, self._schedulers = models, optimizers, schedulers
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        # Found once: after an evaluation, `fully_shard` leaves gathered copies in their places.
        self._weights = named_parameters(models, optimizers)
        self._flags = self._trained_flags()
        # A GAN's are frozen and unfrozen at every step.
        self._ever_trained = {name for name, each in self._weights.items() if each.requires_grad}

    def size(self) -> int:
        """In bytes."""
        sizes: list[int] = []

        def count(tensor: Tensor) -> None:
            sizes.append(local_shard(tensor).numel() * tensor.element_size())

        map_tensors(count, [self._tensors(), [list(each.values()) for each in self._states()]])
        return sum(sizes)

    def copy(self, reusing: Contents | None = None) -> Contents:
        """`reusing` is overwritten: new memory would cost more than the copying does."""
        spare = defaultdict(list)
        if reusing:
            states = [value for each in reusing["states"] for value in each.values()]
            values = [value for each in states if isinstance(each, dict) for value in each.values()]
            for each in [*reusing["tensors"].values(), *values]:
                if isinstance(each, Tensor) and each.layout is torch.strided:
                    spare[each.shape, each.dtype].append(each)

        def to_host(tensor: Tensor) -> Tensor:
            tensor = local_shard(tensor)
            if tensor.layout is torch.strided and (free := spare[tensor.shape, tensor.dtype]):
                return free.pop().copy_(tensor)
            return tensor.to("cpu", copy=True)

        groups = [
            [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
            for each in self._optimizers
        ]
        parts = {
            "states": self._states(),
            "groups": groups,
            "schedulers": [each.state_dict() for each in self._schedulers],
            "scaler": self._scaler and self._scaler.state_dict(),
        }
        tensors = {name: to_host(tensor) for name, tensor in self._tensors().items()}
        return {"tensors": tensors, **map_tensors(to_host, parts, _plain)}

    @torch.no_grad()
    def restore(self, contents: Contents, steps_lost: int) -> None:
        # One that counts epochs stays with the loop, which does not go back.
        with_schedule = any(
            _counts_steps(scheduler, saved, steps_lost)
            for scheduler, saved in zip(self._schedulers, contents["schedulers"], strict=True)
        )
        for name, tensor in (self._weights | dict(self._buffers())).items():
            saved = contents["tensors"].get(name)
            # A buffer that has changed its shape is a cache.
            if saved is not None and saved.shape == local_shard(tensor).shape:
                local_shard(tensor).copy_(saved)
            if tensor.is_leaf and tensor.grad is not None:
                local_shard(tensor.grad).zero_()
        for optimizer, states, groups in zip(
            self._optimizers, contents["states"], contents["groups"], strict=True
        ):
            self._restore_optimizer(optimizer, states, groups, with_schedule)
        for scheduler, saved in zip(self._schedulers, contents["schedulers"], strict=True):
            if with_schedule:
                scheduler.load_state_dict(copy.deepcopy(saved))
        if self._scaler:
            self._scaler.load_state_dict(contents["scaler"])

    def buffers(self) -> dict[str, Tensor]:
        return {name: local_shard(each).to("cpu", copy=True) for name, each in self._buffers()}

    def newly_trained(self) -> dict[str, Tensor]:
        """Copies of the weights that are about to be trained for the first time."""
        earlier, self._flags = self._flags, self._trained_flags()
        if self._flags == earlier:
            return {}
        if len(self._flags) != len(earlier):  # a new group
            self._weights = named_parameters(self._models, self._optimizers) | self._weights
        if self._ever_trained >= (now := {n for n, w in self._weights.items() if w.requires_grad}):
            return {}
        new, self._ever_trained = now - self._ever_trained, now | self._ever_trained
        return {name: local_shard(self._weights[name]).to("cpu", copy=True) for name in new}

    def _trained_flags(self) -> list[bool]:
        flags: list[bool] = []
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                flags += map(_IS_TRAINED, group["params"])
        return flags

    def _kept(self) -> dict[str, Tensor]:
        """A large frozen base never changes. Few frozen weights may be a moving average."""
        weights = {name: each for name, each in self._weights.items() if holds_values(each)}
        trained = {name: each for name, each in weights.items() if name in self._ever_trained}
        sizes = [sum(each.numel() for each in part.values()) for part in (trained, weights)]
        return weights if sizes[1] <= 3 * sizes[0] else trained

    def _tensors(self) -> dict[str, Tensor]:
        return self._kept() | dict(self._buffers())

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for number, model in enumerate(self._models):
            for name, buffer in model.named_buffers(f"buffers[{number}]"):
                if holds_values(buffer) and not is_packed(buffer):
                    yield name, buffer

    def _states(self) -> list[dict[Any, Any]]:
        """Each optimizer's, by the weight's name."""
        names = {weight: name for name, weight in self._weights.items()}
        return [
            {names.get(key, key): state for key, state in _owner(optimizer).state.items()}
            for optimizer in self._optimizers
        ]

    def _restore_optimizer(
        self,
        optimizer: Optimizer,
        states: dict[Any, Any],
        groups: list[dict[str, Any]],
        with_rate: bool,
    ) -> None:
        live = _owner(optimizer).state
        names = {weight: name for name, weight in self._weights.items()}
        for key in list(live):
            if (name := names.get(key, key)) in states:
                device = key.device if isinstance(key, Tensor) else None
                live[key] = _restored(live[key], states[name], device)
            else:
                del live[key]
        for group, saved in zip(optimizer.param_groups, groups, strict=False):
            # A rate stays in step with the scheduler that sets it.
            for option in saved.keys() - (set() if with_rate else {"lr"}):
                group[option] = _restored(group.get(option), saved[option], None)


def _counts_steps(scheduler: Any, saved: dict[str, Any], steps: int) -> bool:
    position, earlier = position_of(scheduler), saved.get("last_epoch")
    return position is None or earlier is None or position - earlier >= steps / 2


def _owner(optimizer: Optimizer) -> Optimizer:
    """`ZeroRedundancyOptimizer` keeps this rank's state in another."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def _restored(live: Any, saved: Any, device: torch.device | None) -> Any:
    """In place where it can be, so that a tensor keeps its device, its type and its sharding."""
    if isinstance(live, dict) and isinstance(saved, dict):
        return {key: _restored(live.get(key), value, device) for key, value in saved.items()}
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        shard = local_shard(live)
        if shard.layout is torch.strided and shard.shape == saved.shape:
            shard.copy_(saved)
            return live
    return map_tensors(lambda tensor: tensor.to(device, copy=True), saved, copy.deepcopy)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):  # which `torch.load` would refuse
        return value.item()
    return value if value is None or isinstance(value, int | float | str) else copy.deepcopy(value)
