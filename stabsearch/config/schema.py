"""The config's keys, and the messages for getting them wrong."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from stabsearch.config.keys import KeyPath, Origin, dotted
from stabsearch.config.sizes import MAX_COUNT
from stabsearch.config.values import (
    BOOLEANS,
    Boolean,
    Count,
    Decay,
    Device,
    Eps,
    HeldCount,
    JobShare,
    Number,
    Param,
    Positive,
    PrecisionName,
    Seconds,
    Seed,
    Share,
    Size,
    TrialSteps,
    Warmup,
    WeightDecay,
    axis,
    distinct,
    lowered,
    shown,
    words,
)
from stabsearch.core.errors import SettingsError, suggest

_ONE_OR_MANY, _DISTINCT = BeforeValidator(axis), AfterValidator(distinct)
# The values at which a range under `params` or `optimizer` is tried.
RANGE_VALUES = 5
MIN_SIZES, MAX_SIZES = 3, 12
_MAX_PROBLEMS = 100


class _UnknownKeyError(ValueError):
    def __init__(self, key: Any, hint: str) -> None:
        super().__init__(f"unknown key {shown(key)}. {hint}")
        self.key = key


def _option_hint(key: Any, keys: list[str]) -> str:
    """For an optimizer's option that is in the wrong place, or has torch's name."""
    if key == "betas" and "beta1" in keys:
        return "Give `beta1` and `beta2` separately"
    if key in OptimizerBaseline.model_fields and "optimizer" in keys:
        return "It belongs under `optimizer`"
    return ""


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        keys = list(cls.model_fields)
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            examples = ", ".join(keys[:3])
            raise ValueError(f"expected keys such as {examples}, but found {shown(given)}")
        for key in given:
            if key not in keys:
                inner = [name for name, section in _SECTIONS.items() if key in section.model_fields]
                hint = (
                    f"It belongs under `{'` or `'.join(inner)}`" if cls is Config and inner else ""
                )
                raise _UnknownKeyError(
                    key, hint or _option_hint(key, keys) or suggest(str(key), keys)
                )
        # A key left empty takes its default.
        return {key: value for key, value in given.items() if value is not None}


class Rates(_Section):
    low: Positive | None = None
    high: Positive | None = None
    values: Annotated[list[Positive], _ONE_OR_MANY, _DISTINCT] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low and self.high and self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g}). Swap them")
        return self


def _range_or_values(given: Any) -> Any:
    return given if isinstance(given, Mapping | Rates) else {"values": given}


def inner_values(low: float, high: float, *, log: bool) -> list[float]:
    """The values that a range is tried at between its ends, before any rounding."""
    shares = [position / (RANGE_VALUES - 1) for position in range(1, RANGE_VALUES - 1)]
    return [low * (high / low) ** x if log else low + (high - low) * x for x in shares]


class ParamRange(_Section):
    low: Param
    high: Param
    log: Boolean = True

    @model_validator(mode="after")
    def _spreadable(self) -> Self:
        for end in (self.low, self.high):
            if type(end) not in (int, float) or abs(end) > MAX_COUNT:
                raise ValueError(f"a range needs numbers up to {MAX_COUNT:,}, not {shown(end)}")
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g}). Swap them")
        if self.log and self.low <= 0:
            raise ValueError("a range is spread by ratio, so low must be above 0. Add `log: false`")
        return self

    @property
    def values(self) -> list[float]:
        """Whole numbers, where both ends are."""
        low, high = self.low, self.high
        inner = inner_values(low, high, log=self.log)
        if type(low) is type(high) is int and high - low > 1:
            return [low, *map(round, inner), high]
        rounded = (min(max(float(f"{value:.3g}"), low), high) for value in inner)
        return [*map(float, (low, *rounded, high))]


def _spread(given: Any) -> Any:
    return ParamRange.model_validate(given).values if isinstance(given, Mapping) else given


_RANGE = BeforeValidator(_spread)


class OptimizerSpace(_Section):
    weight_decay: Annotated[list[WeightDecay], _ONE_OR_MANY, _RANGE, _DISTINCT] | None = None
    beta1: Annotated[list[Decay], _ONE_OR_MANY, _RANGE, _DISTINCT] | None = None
    beta2: Annotated[list[Decay], _ONE_OR_MANY, _RANGE, _DISTINCT] | None = None
    eps: Annotated[list[Eps], _ONE_OR_MANY, _RANGE, _DISTINCT] | None = None
    momentum: Annotated[list[Decay], _ONE_OR_MANY, _RANGE, _DISTINCT] | None = None


class OptimizerBaseline(_Section):
    weight_decay: WeightDecay | None = None
    beta1: Decay | None = None
    beta2: Decay | None = None
    eps: Eps | None = None
    momentum: Decay | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _one_value(cls, given: Any) -> Any:
        if isinstance(given, Mapping | list | tuple):
            raise ValueError("a baseline takes one value. List several under space.optimizer")
        return given


class Space(_Section):
    lr: Annotated[Rates, BeforeValidator(_range_or_values)] = Rates()
    """A range, `{low: 1e-5, high: 1}`, one bound, or a list. By default it is found for you."""
    warmup_steps: Annotated[list[Warmup], _ONE_OR_MANY, _DISTINCT] | None = None
    """Steps, or percentages of the job. Any axis may be one value or a list. By default a tenth of
    the budget, and at most 2% of the job."""
    precision: Annotated[list[PrecisionName], _ONE_OR_MANY, _DISTINCT] | None = None
    """By default the baseline's, or fp32."""
    batch_size: Annotated[list[Count], _ONE_OR_MANY, _DISTINCT] | None = None
    """Samples per step, over all ranks. By default the baseline's, or 32."""
    params: dict[str, Annotated[list[Param], _ONE_OR_MANY, _RANGE, _DISTINCT]] = {}
    """The factory's keyword arguments. A range, `{low: 1e-3, high: 0.3}`, is five values spread by
    ratio, or evenly with `log: false`."""
    optimizer: OptimizerSpace = OptimizerSpace()
    """`weight_decay`, `beta1`, `beta2`, `eps` and `momentum`, set in each group that has them. A
    group with no weight decay keeps none."""
    max_grad_norm: Annotated[list[Positive | None], _ONE_OR_MANY, _DISTINCT] | None = None
    """Clipping norms. `null` leaves it as the workload has it."""
    warmup_start: Share = 0.0
    """The share of the peak that the warmup starts from. By default 0."""


class Baseline(_Section):
    lr: Positive | None = None
    warmup_steps: Warmup = None
    precision: PrecisionName | None = None
    batch_size: Count | None = None
    params: dict[str, Param] = {}
    optimizer: OptimizerBaseline = OptimizerBaseline()
    max_grad_norm: Positive | None = None
    warmup_start: Share | None = None


class Budget(_Section):
    share: JobShare | None = None
    """A cap on everything, as a share of the job's cost. By default a tenth, or what a sound answer
    needs."""
    steps: Count | None = None
    """A cap on the steps of the search alone."""
    trials: Count | None = None
    """A cap on its trials."""
    time: Seconds | None = None
    """A limit on everything, such as `90s` or `1h30m`."""


class Scale(_Section):
    param: str
    """The keyword that sets the model's size."""
    sizes: Annotated[list[Size], _ONE_OR_MANY, _DISTINCT]
    """3 to 12 small sizes."""
    target: Size
    """The job's size, above all of them."""
    run_target: Boolean = True
    """With `false`, the target is never built."""

    @model_validator(mode="after")
    def _extrapolates(self) -> Self:
        if not MIN_SIZES <= len(self.sizes) <= MAX_SIZES:
            raise ValueError(
                f"it takes {MIN_SIZES} to {MAX_SIZES} small sizes, and has {len(self.sizes)}. "
                "Three that span 4x or more do best, as in [128, 256, 512]"
            )
        if self.target <= max(self.sizes):
            raise ValueError(
                f"the target ({self.target}) must be above every size. To sweep it beside them, "
                "list them all under space.params"
            )
        return self


class Confirm(_Section):
    runs: HeldCount | None = None
    """Fresh seeds that a recommendation must pass. By default as many as the budget allows, from 1
    to 10."""
    steps: Count | None = None
    """Their length. By default a tenth of the budget, and at most 1,000."""
    risk: Annotated[Positive, Field(ge=0.001, lt=1)] | None = None
    """A bound on the risk, at 95% confidence: 0.1 takes 29 runs."""
    enabled: Boolean = True
    """`confirm: false` gives the map alone."""


class Scan(_Section):
    time: Seconds | None = None
    """How long the data is scanned for. By default 10 s."""
    forward: Boolean = False
    """Whether the model is run on every batch that is read."""
    enabled: Boolean = True
    """`scan: false` leaves the scan out."""


class Ray(_Section):
    address: str | None = None
    """A cluster's `HOST:PORT`, or `auto`. Without it, a private Ray is started."""
    cpus: Positive | None = None
    """For each trial, or each of its ranks."""
    gpus: Annotated[Number, Field(ge=0)] | None = None
    """Likewise, and it may be a fraction."""


def _enabled_or_keys(given: Any) -> Any:
    given = BOOLEANS.get(lowered(given), given) if isinstance(given, str) else given
    return {"enabled": given} if isinstance(given, bool) else given


class Config(_Section):
    name: Annotated[str, BeforeValidator(str), Field(max_length=200)] | None = None
    """The report's title. By default the folder's name."""
    workload: str | None = None
    """The factory, as `file.py:function` from the config's folder, or `package.module:function`."""
    command: Annotated[list[str], BeforeValidator(words), Field(min_length=1)] | None = None
    """A script's command, in place of `workload`."""
    templates: dict[str, str] = {}
    """Files of settings, by the name of their placeholder."""
    loss_pattern: str | None = None
    """A regular expression that finds a script's `loss` and `step`."""
    space: Space = Space()
    baseline: Baseline | None = None
    """What you meant to launch: `lr`, and one value of any other key of `space`. It is judged, and
    fixed if it fails."""
    scale: Scale | None = None
    trial_steps: TrialSteps | None = None
    """The length of the search's trials. By default 4% of the budget, and at most 100."""
    job_steps: Count | None = None
    """The real job's length, which the answer is for. Without it, 10 times `trial_steps`."""
    job_samples: Count | None = None
    """In place of `job_steps`, so that batch sizes are compared on equal data."""
    budget: Budget = Budget()
    confirm: Annotated[Confirm, BeforeValidator(_enabled_or_keys)] = Confirm()
    scan: Annotated[Scan, BeforeValidator(_enabled_or_keys)] = Scan()
    executor: Annotated[Literal["local", "ray"], BeforeValidator(lowered)] = "local"
    """`local` or `ray`."""
    ray: Ray = Ray()
    workers: HeldCount | None = None
    """Trials at once. By default one for each GPU, or for each core up to 4."""
    ranks: HeldCount | None = None
    """Processes, and GPUs, for each trial."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    seed: Seed = 0
    """With the same machine and up to 8 workers it fixes the answer, unless a time limit, step
    times or a nondeterministic kernel decide."""
    allow_changed: Boolean = False
    """Keeps a folder's trials although the workload has changed."""
    writable: Annotated[list[str], _ONE_OR_MANY] = []
    """Folders in which a trial's writes are real."""
    allow_unprotected: Boolean = False
    """Runs a script on a kernel without Landlock."""
    stall_timeout: Seconds | None = None
    """How long a worker may be silent."""
    _origin: Origin = PrivateAttr(default=Origin())

    def error(self, key: str, message: str) -> SettingsError:
        """An error that names the file and line of a dotted key, if it came from a file."""
        return self._origin.error(tuple(key.split(".")), message)


_SECTIONS: dict[str, type[_Section]] = {"space": Space, "baseline": Baseline}


def validate(given: Any, source: str | Origin) -> Config:
    origin = Origin(source) if isinstance(source, str) else source
    try:
        config = Config.model_validate(given)
    except ValidationError as error:
        found = [_described(problem) for problem in error.errors()[:_MAX_PROBLEMS]]
        text = "\n".join(origin.locate(path, message) for path, message in found[:5])
        raise SettingsError(
            text, {dotted(path): f"{message}." for path, message in found}
        ) from None
    config._origin = origin
    return config


def _described(problem: Mapping[str, Any]) -> tuple[KeyPath, str]:
    path: KeyPath = problem["loc"]
    if path[:3] == ("space", "lr", "values"):  # a key that the user seldom writes
        path = path[:2] + path[3:]
    context = problem.get("ctx", {})
    complaint = problem["msg"].removeprefix("Input ")
    if problem["type"] == "less_than_equal":
        complaint = f"is over the limit of {int(context['le']):,}"
    cause = context.get("error")
    if problem["type"] == "missing":
        return path[:-1], f"{dotted(path)} is missing. Add it"
    message = str(cause or f"{shown(problem['input'])} {complaint}")
    if path:
        message = f"{dotted(path)}: {message}"
    if isinstance(cause, _UnknownKeyError):
        path = (*path, cause.key)
    return path, message.rstrip(".")
