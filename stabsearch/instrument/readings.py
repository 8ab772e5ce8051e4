"""The scalars of one step. They wait on the device, and are all read with one synchronisation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stabsearch.core.errors import StabsearchError


class Readings:
    def __init__(self) -> None:
        self._waiting: list[tuple[str, Tensor, float]] = []
        # A step may return a tensor that was read with its update. Holding it keeps its id its own.
        self._known: dict[tuple[int, int], tuple[Tensor, float]] = {}
        self.tensors: dict[str, list[Tensor]] = {}

    def add(self, name: str, value: Tensor, share: float = 1.0) -> None:
        """Queue a value to be read. Values of one name add up."""
        self._waiting.append((name, value, share))
        self.tensors.setdefault(name, []).append(value)

    def read(self) -> dict[str, float]:
        """What has been added since the last call."""
        waiting = self._waiting
        self._waiting = []
        away = (value for _, value, _ in waiting if not value.is_cpu)
        if unread := [value for value in away if _key(value) not in self._known]:
            scalars = [each.detach().to(unread[0].device, torch.float32) for each in unread]
            for value, number in zip(unread, torch.stack(scalars).tolist(), strict=True):
                self._known[_key(value)] = value, number
        totals: dict[str, float] = {}
        for name, value, share in waiting:
            number = value.item() if value.is_cpu else self._known[_key(value)][1]
            totals[name] = totals.get(name, 0.0) + share * number
        return totals


def _key(value: Tensor) -> tuple[int, int]:
    return id(value), 0 if value.is_inference() else value._version


def scalars_in(returned: Any, *, need_loss: bool = True) -> dict[str, Tensor]:
    """The named scalars in what a loss function or step returned."""
    if returned is None and not need_loss:
        return {}
    if isinstance(returned, Tensor) and not returned.dim():
        return {"loss": returned}
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    scalars = {
        str(name): _scalar(value)
        for name, value in named.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    }
    if need_loss and "loss" not in scalars:
        value = named.get("loss")
        if "loss" not in named:
            found = f"the keys {list(named)}, with none named 'loss'"
        elif isinstance(value, Tensor):
            found = f"a tensor of shape {tuple(value.shape)}: reduce it with .mean()"
        else:
            found = f"{type(value).__name__}: return a scalar tensor, or a dict with a 'loss'"
        raise StabsearchError(f"The loss must be one number, but the workload gave {found}.")
    return scalars


def _scalar(value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor.reshape(()) if tensor.dim() else tensor
