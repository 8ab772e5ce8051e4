"""Copy all that training changes off the device, and put it back in place."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.guard.model_state import Contents, ModelState, host_copy, size_of
from stabsearch.instrument.tensors import local_shard, map_tensors

# Options of a group that only go back with a scheduler, which sets them.
_SCHEDULED = {"lr", "betas", "momentum"}
# Options that only the user changes. Any other may be the optimizer's own state.
_USERS = {"weight_decay", "eps"}
_IS_TRAINED = attrgetter("requires_grad")


class JobState:
    """The models, optimizers, schedulers and scaler. Under `fully_shard`, this rank's shards."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        scaler: Any,
    ) -> None:
        self.models = ModelState(models, optimizers)
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._flags = self._trained_flags()

    def size(self) -> int:
        """Return the bytes of one snapshot."""
        sizes: list[int] = []
        parts = [self.models.held, self.models.extra_states(), self._states()]
        map_tensors(lambda tensor: sizes.append(size_of(tensor)), parts)
        return sum(sizes)

    def copy(self, reusing: Contents | None = None) -> Contents:
        """Make a snapshot. It overwrites `reusing`: new memory costs more than the copying does."""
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
            return host_copy(tensor)

        groups = [
            [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
            for each in self._optimizers
        ]
        parts = self.models.contents() | {
            "states": self._states(),
            "groups": groups,
            "schedulers": [each.state_dict() for each in self._schedulers],
            "scaler": self._scaler and self._scaler.state_dict(),
        }
        contents: Contents = map_tensors(to_host, parts, _plain)
        return contents

    def counts_steps(self, contents: Contents, steps_lost: int) -> bool:
        """Whether a scheduler counts steps. One that counts epochs stays with the user's loop."""
        for scheduler, saved in zip(self._schedulers, contents["schedulers"], strict=True):
            inner = getattr(scheduler, "scheduler", scheduler)  # accelerate's
            position = getattr(inner, "last_epoch", None)
            earlier = saved.get("last_epoch")
            if position is None or earlier is None or position - earlier >= steps_lost / 2:
                return True
        return False

    @torch.no_grad()
    def restore(self, contents: Contents, *, with_schedule: bool, is_graphed: bool) -> None:
        """Put a snapshot back. `is_graphed` is for an update that needs its tensors to stay."""
        self.models.restore(contents)
        for name, module in self.models.with_extra_state().items():
            if name in contents.get("extra", {}):
                saved = contents["extra"][name]
                module.set_extra_state(_restored(module.get_extra_state(), saved, None))
        left = _USERS if with_schedule else _USERS | _SCHEDULED
        for optimizer, states, groups in zip(
            self._optimizers, contents["states"], contents["groups"], strict=True
        ):
            self._restore_states(optimizer, states, is_graphed)
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                for option in saved.keys() - left:
                    group[option] = _restored(group.get(option), saved[option], None)
        if with_schedule:
            for scheduler, saved in zip(self._schedulers, contents["schedulers"], strict=True):
                _restore_scheduler(scheduler, saved)
        if self._scaler:
            self._scaler.load_state_dict(contents["scaler"])

    def before_update(self) -> None:
        """Keep the values of any weights that are about to be trained for the first time."""
        flags = self._trained_flags()
        if flags != self._flags:
            self._flags = flags
            self.models.keep_newly_trained()

    def _trained_flags(self) -> list[bool]:
        flags: list[bool] = []
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                flags += map(_IS_TRAINED, group["params"])
        return flags

    def _states(self) -> list[dict[Any, Any]]:
        """Return each optimizer's state, by the weight's name."""
        names = {weight: name for name, weight in self.models.weights.items()}
        return [
            {names.get(key, key): state for key, state in _owner(optimizer).state.items()}
            for optimizer in self._optimizers
        ]

    def _restore_states(
        self, optimizer: Optimizer, states: dict[Any, Any], is_graphed: bool
    ) -> None:
        live = _owner(optimizer).state
        names = {weight: name for name, weight in self.models.weights.items()}
        for key in list(live):
            name = names.get(key, key)
            if name in states:
                device = key.device if isinstance(key, Tensor) else None
                live[key] = _restored(live[key], states[name], device)
            elif is_graphed:
                map_tensors(Tensor.zero_, live[key])
            else:
                del live[key]


def _owner(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that has this rank's state. `ZeroRedundancyOptimizer` wraps it."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def _restore_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    """Load a scheduler's state, keeping the entries of groups that were added since then."""
    state = copy.deepcopy(saved)
    live = scheduler.state_dict()
    if len(live.get("base_lrs", ())) > len(state.get("base_lrs", ())):
        for key, value in state.items():
            if isinstance(value, list):
                value.extend(live[key][len(value) :])
    scheduler.load_state_dict(state)


def _restored(live: Any, saved: Any, device: torch.device | None) -> Any:
    """Return `saved`, in `live`'s tensors where it fits, to keep their device and sharding."""
    if isinstance(live, dict) and isinstance(saved, dict):
        return {key: _restored(live.get(key), value, device) for key, value in saved.items()}
    if type(live) is type(saved) and type(live) in (list, tuple) and len(live) == len(saved):
        return type(live)(_restored(*pair, device) for pair in zip(live, saved, strict=True))
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        shard = local_shard(live)
        if shard.layout is torch.strided and shard.shape == saved.shape:
            shard.copy_(saved)
            return live
        device = live.device
    return map_tensors(lambda tensor: tensor.to(device, copy=True), saved, copy.deepcopy)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):  # which `torch.load` would refuse
        return value.item()
    return value if value is None or isinstance(value, int | float | str) else copy.deepcopy(value)
