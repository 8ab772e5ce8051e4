"""What passes between a sweep and the instrument inside a user's own training loop."""

from dataclasses import dataclass, field

from stabsearch.core.axes import ParamValue
from stabsearch.core.worker_reports import OptimizerReport, ScheduleReport

REFUSED = "The script cannot be attached to"
# Files in the folder of a launched job: what to do, that it is guarded, and why the guard gave up.
JOB_ORDER = "order.json"
JOB_GUARDED = "guarded"
JOB_BROKE = "broke"
JOB_HAS_REWARD = "has-reward"
# Of a start-up, this much is Python's own and the clock's noise.
UNCOUNTED_START_SECONDS = 0.25
# Each outermost import of a library, with the environment variables that were set before it.
Imports = list[tuple[str, dict[str, str]]]


def refusal(reason: str) -> str:
    return (
        f"{REFUSED}: {reason}. Pass the rate as an argument instead, as in "
        "`stabsearch run -- python train.py --lr {lr}`: the loss is then read from what it prints."
    )


@dataclass(frozen=True, kw_only=True)
class Libraries:
    """What a script imports, and the Python that it runs in. It is never stored."""

    python: str
    imports: Imports


@dataclass(frozen=True, kw_only=True)
class Survey:
    """A job's own settings, as its first steps and its schedule show them."""

    # The rate that its first optimizer is built with.
    lr: float
    warmup_steps: int
    # The highest rate that the schedule gives each group of each optimizer.
    peaks: list[list[float]]
    # The first optimizer's peak over `lr`. A scheduler may multiply it by anything.
    peak_ratio: float
    precision: str
    schedule: ScheduleReport
    # The steps that remain of the job, and what states them.
    job_steps: int | None = None
    length_source: str = ""
    # It was read from a variable by its name, which the user should be told.
    length_is_named: bool = False
    steps_per_epoch: int | None = None
    optimizers: OptimizerReport = field(default_factory=OptimizerReport)
    normalised: bool = False
    pretrained: bool = False
    shrinkage: float = 0.0
    environment: dict[str, str] = field(default_factory=dict)
    # Whether it gives a held-out loss, what that costs in steps (0 where a part of the held-out
    # data can be taken), and the most steps that a run may have to wait for it.
    evaluates: bool = False
    evaluation_steps: float = 0.0
    longest_wait: int = 0
    # The forward passes of every step that get no gradient, such as a teacher's.
    idle_passes: int = 0
    step_seconds: float = 0.0
    # From the start of its process to its first step, without its imports.
    start_seconds: float = 0.0
    # What the survey itself trained.
    steps: int = 0
    parameters: int = 0

    @property
    def start_steps(self) -> int:
        """What starting one more run costs, in steps."""
        seconds = max(0.0, self.start_seconds - UNCOUNTED_START_SECONDS)
        return round(seconds / self.step_seconds) if self.step_seconds else 0

    def can_run_in(self, precision: str) -> bool:
        """Autocast can be switched off or given bf16. The weights keep the script's own type."""
        is_mixed = self.precision.endswith("-mixed")
        return precision == self.precision or (is_mixed and precision in ("fp32", "bf16-mixed"))


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The settings that a framework's Trainer was given. None where it has none of its own."""

    lr: float | None = None
    warmup_steps: int = 0
    precision: str = "fp32"
    batch_size: int | None = None
    job_steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class Steering:
    """What is changed in a job. The defaults change nothing."""

    lr_scale: float = 1.0
    warmup_steps: int = 0
    warmup_start: float = 0.0
    own_warmup_steps: int = 0
    peaks: list[list[float]] = field(default_factory=list)
    max_grad_norm: float | None = None
    options: dict[str, float] = field(default_factory=dict)
    cures: dict[str, ParamValue] = field(default_factory=dict)
    precision: str | None = None
    # Added to each seed that the job sets. None also leaves a job that sets none unseeded.
    seed_offset: int | None = None
