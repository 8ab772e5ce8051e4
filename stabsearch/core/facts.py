"""What the preflight learnt about the workload."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Facts:
    environment: dict[str, str] = field(default_factory=dict)
    optimizer: str = ""
    own_scheduler: bool = False
    # Axes that the workload does not follow, so that no fix is sought on them.
    ignored: list[str] = field(default_factory=list)
    # Precisions that failed within a few steps at a tiny rate: the search settles these first.
    suspect_precisions: list[str] = field(default_factory=list)
    loader_batch_size: int | None = None
    # The samples of an epoch, where that is known.
    data_size: int | None = None
    # Whether the model starts from trained weights.
    pretrained: bool = False
    has_validation: bool = False
    held_out_unit: int = 1
    # The steps of a warmup that ignores `warmup_steps`, and whether it ignores `job_steps` too.
    own_warmup: int = 0
    fixed_warmup: bool = False
    # The share of its steps that the schedule spends near its peak. It is 1 if constant.
    peak_share: float = 1.0
    # The rate at even steps through the job, as a share of its peak. Empty where it is not known.
    schedule: list[float] = field(default_factory=list)
    # Whether the model has normalisation layers. None if that cannot be seen.
    normalised: bool | None = None
    # The share by which weight decay shrinks the weights in a step at a rate of 1.
    shrinkage: float = 0.0
    # The shortest run that can be judged, where a script logs seldom.
    shortest_run: int = 0
    # Where the search for the limit starts, if not at the optimizer's usual one.
    expected_limit: float | None = None
    # Those that a script can be given from inside.
    precisions: list[str] | None = None
    step_seconds: float = 0.0
    startup_seconds: float = 0.0
    # With `scale`, of the target: its step's time, and whether it ran out of memory.
    target_step_seconds: float | None = None
    target_too_large: bool = False
    # How to write a recommendation for the user's framework: see report/launch.py.
    launch: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    # Torch gives some warnings only once in a process, and so to no trial.
    warnings: list[str] = field(default_factory=list)

    @property
    def on_cpu(self) -> bool:
        return self.environment.get("device", "cpu") == "cpu"

    def can_test(self, precision: str) -> bool:
        """On a CPU, tf32 is plain fp32."""
        if self.precisions is not None:
            return precision in self.precisions
        return precision != "tf32" or not self.on_cpu
