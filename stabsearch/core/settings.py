"""Settings, cells and precisions."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from stabsearch.core.axes import AXES, ParamValue

# From the least likely to fail to the most.
PRECISIONS = ("fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
PARAM_PREFIX = "params."
OPTIMIZER_PREFIX = "optimizer."
CURE_PREFIX = "cures."
# The fields of a cell that hold values by name. Each value is an axis, called `FIELD.NAME`.
NAMED_FIELDS = ("params", "optimizer", "cures")
NAMED_PREFIXES = (PARAM_PREFIX, OPTIMIZER_PREFIX, CURE_PREFIX)


def flattened(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"optimizer": {"eps": 1e-8}}` into `{"optimizer.eps": 1e-8}`, and `params` alike."""
    flat = {}
    for field, value in fields.items():
        if field in NAMED_FIELDS:
            flat.update({f"{field}.{name}": item for name, item in dict(value).items()})
        else:
            flat[field] = value
    return flat


def nested(axes: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flattened`."""
    fields: dict[str, Any] = {}
    for axis, value in axes.items():
        if axis.startswith(NAMED_PREFIXES):
            field, _, name = axis.partition(".")
            fields.setdefault(field, {})[name] = value
        else:
            fields[axis] = value
    return fields


@dataclass(frozen=True, kw_only=True)
class Cell:
    """Settings without the learning rate."""

    warmup_steps: int
    precision: str
    batch_size: int
    params: tuple[tuple[str, ParamValue], ...] = ()
    max_grad_norm: float | None = None
    warmup_start: float = 0.0
    # Sorted by name. An option that is left out stays as the workload has it.
    optimizer: tuple[tuple[str, float], ...] = ()
    # Sorted by name. Only a fix has any: see diagnosis/cures.py.
    cures: tuple[tuple[str, ParamValue], ...] = ()

    def at(self, lr: float) -> "Settings":
        return Settings(lr=lr, cell=self)

    def axes(self) -> dict[str, ParamValue]:
        """The value on each axis that a sweep can vary, with `params.NAME` and `optimizer.NAME`."""
        named = flattened({field: getattr(self, field) for field in NAMED_FIELDS})
        clipping = {"max_grad_norm": self.max_grad_norm} if self.max_grad_norm else {}
        return {name: getattr(self, name) for name in AXES} | clipping | named

    def changed(self, change: Mapping[str, Any]) -> Self:
        """A copy with other values on these axes. It may gain anything but a param."""
        fields = nested(change)
        params = fields.pop("params", {})
        optimizer = dict(self.optimizer) | fields.pop("optimizer", {})
        cures = dict(self.cures) | fields.pop("cures", {})
        return replace(
            self,
            params=tuple((name, params.get(name, old)) for name, old in self.params),
            optimizer=tuple(sorted(optimizer.items())),
            cures=tuple(sorted(cures.items())),
            **fields,
        )

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self) | {field: dict(getattr(self, field)) for field in NAMED_FIELDS}
        for optional in ("max_grad_norm", "warmup_start", "optimizer", "cures"):
            if not fields[optional]:
                del fields[optional]
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        named = {field: tuple(sorted(fields.get(field, {}).items())) for field in NAMED_FIELDS}
        return cls(**{**fields, **named})

    @classmethod
    def of(cls, record: Any) -> Self:
        """The cell of an object that has a cell's fields among its attributes."""
        names = (name for name in cls.__dataclass_fields__ if hasattr(record, name))
        return cls.from_dict({name: getattr(record, name) for name in names})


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
    """Write a learning rate in the one notation of all reports: 3e-4, 4.5e-2, and 2 for 2e0."""
    return format_scientific(lr).removesuffix("e0")


def format_scientific(value: float) -> str:
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def describe(fields: Mapping[str, Any]) -> str:
    """Settings, a cell or a change, as a person would say it."""
    parts = []
    for name, value in flattened(fields).items():
        if name.startswith(PARAM_PREFIX):
            parts.append(f"{name.removeprefix(PARAM_PREFIX)}={value}")
        elif name == "lr":
            parts.append(f"lr {format_rate(value)}")
        elif value is not None:
            label = AXES[name].label if name in AXES else f"{name.rpartition('.')[2]} "
            parts.append(f"{label}{value}")
    return ", ".join(parts)
