"""Read single values as people type them."""

import json
import math
import re
import reprlib
import shlex
from decimal import Decimal
from numbers import Integral
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter

from stabsearch.config.sizes import MAX_COUNT, MAX_HELD, MAX_SEED, MAX_SHARE, check_axis
from stabsearch.core.axes import ParamValue
from stabsearch.core.errors import suggest
from stabsearch.core.settings import PRECISIONS

# A bare half type means mixed precision, as it does for Hugging Face.
BARE_HALVES = {"fp16": "fp16-mixed", "bf16": "bf16-mixed", "16": "fp16-mixed"}
_SPELLINGS = {
    **{name: name for name in PRECISIONS},
    **BARE_HALVES,
    **dict.fromkeys(["32", "32-true", "fp32-true", "float32"], "fp32"),
    "16-mixed": "fp16-mixed",
    "16-true": "fp16-true",
}
BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
}
# How much of the world writes twenty thousand: 20.000.
POINTED_THOUSANDS = r"[1-9]\d{0,2}(?:\.\d{3})++"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d++(?:\.\d++)?)\s*+(sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|[smhd])\s*+"
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 2


def shown(value: Any) -> str:
    """A value for a message, cut short if it is long."""
    return _SHORT.repr(value)


def ambiguous(text: str) -> str:
    """The message for a number with a decimal comma or a thousands separator."""
    readings = []
    if re.fullmatch(r"[-+]?\d{1,20},\d{1,20}([eE][-+]?\d{1,3})?", text) and text[-4:] != ",000":
        readings.append(text.replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3}){1,6}", text):
        readings.append(re.sub("[,.]", "", text))
    fix = "Write decimals with a point, and no thousands separators"
    if readings:
        fix += f": {' or '.join(readings)}"
    return f"{shown(text)} is ambiguous. {fix}"


def _number(value: Any) -> float:
    if isinstance(value, str) and re.match(r"\s*+[-+]?\d++,\d", value):
        raise ValueError(f"{ambiguous(value.strip())}. Put a list in [ ]")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{shown(value)} is not a number")
    return number


def _whole(value: Any) -> int:
    """Read a whole number exactly: a float would round a large seed."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(POINTED_THOUSANDS, value.strip()):
        raise ValueError(ambiguous(value.strip()))
    number = _number(value)
    if not isinstance(value, str) and abs(number) >= 2**53:
        raise ValueError(f"{shown(value)} is too large to be exact. Write it in digits alone")
    exact = Decimal(value if isinstance(value, str) and number else number)
    if exact != exact.to_integral_value():
        raise ValueError(f"{shown(value)} is not a whole number")
    return int(exact)


def _percentage(value: Any) -> float | None:
    """Return the number in a text such as `5%`, or None for any other value."""
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    return _number(value.strip()[:-1]) if is_percentage else None


def _steps_or_percentage(value: Any) -> int | str:
    """Read a number of steps, or a percentage, which stays text until `job_steps` is known."""
    percent = _percentage(value)
    if percent is not None:
        if not 0 <= percent <= 100:
            raise ValueError(f"{shown(value)} is not between 0% and 100% of job_steps")
        return f"{percent!r}%"
    if isinstance(value, float) and 0 < value < 1:
        raise ValueError(
            f"{shown(value)} is not a whole number. For a share of the job, write {100 * value:g}%"
        )
    return _COUNT_OR_ZERO.validate_python(value)


def steps_in(percentage: str, job_steps: int) -> int:
    return math.ceil(round(float(percentage[:-1]) / 100 * job_steps, 6))


def _share_or_percentage(value: Any) -> float:
    percent = _percentage(value)
    return _number(value) if percent is None else percent / 100


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _precision(value: Any) -> str:
    spelling = str(value).strip().lower().replace("_", "-")
    if spelling not in _SPELLINGS:
        raise ValueError(
            f"{shown(value)} is not a precision. The choices are: {', '.join(PRECISIONS)}"
        )
    return _SPELLINGS[spelling]


def _seconds(value: Any) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        value = sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in parts)
    try:
        return _number(value)
    except ValueError:
        raise ValueError(f"{shown(value)} is not a time. Write it like 90s, 10m or 1h30m") from None


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(
            f"{shown(value)} is not a device. {suggest(name, ['auto', 'cpu', 'cuda'])}"
        )
    return name


def _param(value: Any) -> ParamValue:
    value = value.item() if hasattr(value, "item") else value  # a numpy scalar
    if isinstance(value, float):
        return _number(value)
    if value is None or isinstance(value, int | str):
        return value
    raise ValueError(
        f"{shown(value)} cannot be stored. Use numbers, text, true or false, and let the "
        "factory turn them into objects"
    )


def _size(value: Any) -> int | float:
    """Read a model's size. A whole number stays one, since it is likely to be a layer's width."""
    value = _param(value)
    number = _number(value)
    if not 0 < number <= MAX_COUNT:
        raise ValueError(f"{shown(value)} is not a size: give a number above 0")
    return int(number) if number.is_integer() and not isinstance(value, float) else number


def _decay(value: Any) -> float:
    number = _number(value)
    if not 0 <= number < 1:
        raise ValueError(
            f"{shown(value)} is out of range. Give at least 0 and below 1, such as 0.9"
        )
    return number


def _weight_decay(value: Any) -> float:
    number = _number(value)
    if number < 0:
        raise ValueError(f"{shown(value)} is negative. Give 0 or more, such as 0.1")
    return number


def _eps(value: Any) -> float:
    number = _number(value)
    if number <= 0:
        raise ValueError(
            f"{shown(value)} would let the update divide by 0. Give more, such as 1e-8"
        )
    return number


def listed(value: Any) -> Any:
    """Return an axis as a list: any axis may be given as one value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def axis(value: Any) -> Any:
    return listed(check_axis(value))


def words(value: Any) -> Any:
    """Return the arguments of a command that is given as a list, or as one line."""
    return shlex.split(value) if isinstance(value, str) else [_word(each) for each in axis(value)]


def _word(word: Any) -> str:
    # In a YAML list, a bare {lr} reads as a mapping.
    if isinstance(word, dict) and [*word.values()] == [None]:
        return f"{{{next(iter(word))}}}"
    if isinstance(word, dict | list | tuple):
        raise ValueError(f"{shown(word)} is not one argument. Put it in quotes")
    return json.dumps(word) if isinstance(word, bool) else str(word)


def distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty. Give at least one value, or leave the key out")
    return list(dict.fromkeys(values))


Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=MAX_COUNT)]
CountOrZero = Annotated[int, BeforeValidator(_whole), Field(ge=0, le=MAX_COUNT)]
_COUNT_OR_ZERO = TypeAdapter[int](CountOrZero)
Warmup = Annotated[Any, BeforeValidator(_steps_or_percentage)]
JobShare = Annotated[float, BeforeValidator(_share_or_percentage), Field(gt=0, le=MAX_SHARE)]
HeldCount = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=MAX_HELD)]
Seed = Annotated[int, BeforeValidator(_whole), Field(ge=0, le=MAX_SEED)]
TrialSteps = Annotated[int, BeforeValidator(_whole), Field(ge=5, le=MAX_COUNT)]
Boolean = Annotated[bool, BeforeValidator(lowered)]
PrecisionName = Annotated[str, BeforeValidator(_precision)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Device = Annotated[str, BeforeValidator(_device)]
Decay = Annotated[float, BeforeValidator(_decay)]
WeightDecay = Annotated[float, BeforeValidator(_weight_decay)]
Eps = Annotated[float, BeforeValidator(_eps)]
Param = Annotated[Any, BeforeValidator(_param)]
Size = Annotated[Any, BeforeValidator(_size)]
