"""Read single values as people type them."""

import math
import re
import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stabsearch.core.errors import suggest
from stabsearch.core.settings import PRECISIONS, ParamValue

# A bare half type means mixed precision, as it does for Hugging Face.
BARE_HALVES = {"fp16": "fp16-mixed", "bf16": "bf16-mixed", "16": "fp16-mixed"}
_SPELLINGS = {
    **{name: name for name in PRECISIONS},
    **BARE_HALVES,
    **dict.fromkeys(["32", "32-true", "fp32-true", "float32"], "fp32"),
    "16-mixed": "fp16-mixed",
    "16-true": "fp16-true",
}
_UNIT_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(sec|min|[smhd])\s*")


def _number(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+.*", value):
        raise ValueError(f"{value!r} is ambiguous. Write decimals with a point, and lists in [ ]")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not a number")
    return number


def _whole(value: Any) -> int:
    number = _number(value)
    if not number.is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def _precision(value: Any) -> str:
    spelling = str(value).strip().lower().replace("_", "-")
    if spelling not in _SPELLINGS:
        raise ValueError(f"{value!r} is not a precision. The choices are: {', '.join(PRECISIONS)}")
    return _SPELLINGS[spelling]


def _seconds(value: Any) -> float:
    text = str(value).lower()
    if text and not _DURATION_PART.sub("", text):
        return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    try:
        return _number(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a time. Write it like 90s, 10m or 1h30m") from None


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"{value!r} is not a device. {suggest(name, ['auto', 'cpu', 'cuda'])}")
    return name


def _param(value: Any) -> ParamValue:
    value = value.item() if hasattr(value, "item") else value  # a numpy scalar
    if isinstance(value, float):
        return _number(value)
    if value is None or isinstance(value, int | str):
        return value
    raise ValueError(
        f"{value!r} cannot be stored. Use numbers, text, true or false, and let the factory turn "
        "them into objects"
    )


def listed(value: Any) -> Any:
    """Any axis may be one value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def words(value: Any) -> Any:
    """A command as a list, or as one line. In a YAML list, a bare {lr} reads as a mapping."""
    if isinstance(value, str):
        return shlex.split(value)
    return [
        f"{{{next(iter(word))}}}"
        if isinstance(word, dict) and [*word.values()] == [None]
        else str(word)
        for word in listed(value)
    ]


def distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty. Give at least one value, or leave the key out")
    return list(dict.fromkeys(values))


Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
PrecisionName = Annotated[str, BeforeValidator(_precision)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Device = Annotated[str, BeforeValidator(_device)]
Param = Annotated[Any, BeforeValidator(_param)]
