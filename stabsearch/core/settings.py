"""Settings, cells and precisions."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from stabsearch.core.axes import AXES, ParamValue

# From the least likely to fail to the most.
PRECISIONS = ("fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
PARAM_PREFIX = "params."


@dataclass(frozen=True, kw_only=True)
class Cell:
    """Settings without the learning rate."""

    warmup_steps: int
    precision: str
    batch_size: int
    params: tuple[tuple[str, ParamValue], ...] = ()
    max_grad_norm: float | None = None
    warmup_start: float = 0.0

    def at(self, lr: float) -> "Settings":
        return Settings(lr=lr, cell=self)

    def axes(self) -> dict[str, ParamValue]:
        """The value on each axis that a sweep can vary, the user's own as `params.NAME`."""
        own = {PARAM_PREFIX + name: value for name, value in self.params}
        clipping = {"max_grad_norm": self.max_grad_norm} if self.max_grad_norm else {}
        return {name: getattr(self, name) for name in AXES} | clipping | own

    def changed(self, change: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in change.items() if not name.startswith(PARAM_PREFIX)}
        params = tuple((name, change.get(PARAM_PREFIX + name, old)) for name, old in self.params)
        return replace(self, params=params, **own)

    def to_dict(self) -> dict[str, Any]:
        fields = {**asdict(self), "params": dict(self.params)}
        for optional in ("max_grad_norm", "warmup_start"):
            if not fields[optional]:
                del fields[optional]
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "params": tuple(sorted(fields.get("params", {}).items()))})


@dataclass(frozen=True, kw_only=True)
class Settings:
    lr: float
    cell: Cell

    def changed(self, change: Mapping[str, Any]) -> "Settings":
        rest = {name: value for name, value in change.items() if name != "lr"}
        return self.cell.changed(rest).at(change.get("lr", self.lr))

    def unmasked(self, secret_params: Mapping[tuple[str, str], str]) -> "Settings":
        """With each masked param's real value, which is given by its name and masked text."""
        real = {
            PARAM_PREFIX + name: value
            for (name, text), value in secret_params.items()
            if (name, text) in self.cell.params
        }
        return self.changed(real)

    def to_dict(self) -> dict[str, Any]:
        return {"lr": self.lr, **self.cell.to_dict()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Settings":
        rest = {name: value for name, value in fields.items() if name != "lr"}
        return Cell.from_dict(rest).at(fields["lr"])


def round_down(value: float) -> float:
    """Two significant digits, never more than `value`: a rate that a person would type."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit + 1e-9) * unit:.2g}")


def format_rate(lr: float) -> str:
    if lr >= 0.01:
        return f"{lr:.3g}" if lr < 1000 else f"{lr:.0f}"
    return format_scientific(lr)


def format_scientific(value: float) -> str:
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def describe(fields: Mapping[str, Any]) -> str:
    """Settings, a cell or a change, as a person would say it."""
    parts = []
    for name, value in fields.items():
        if name == "params":
            parts += [f"{key}={item}" for key, item in value.items()]
        elif name.startswith(PARAM_PREFIX):
            parts.append(f"{name.removeprefix(PARAM_PREFIX)}={value}")
        elif name == "lr":
            parts.append(f"lr {format_rate(value)}")
        elif value is not None:
            parts.append(f"{AXES[name].label}{value}" if name in AXES else f"{name} {value}")
    return ", ".join(parts)
