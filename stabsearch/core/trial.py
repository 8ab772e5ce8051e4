"""A trial: what to run, and what was seen. Both are plain data that the journal stores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

from stabsearch.core.experiment import Experiment
from stabsearch.core.settings import Settings

Phase = Literal["init", "input", "forward", "loss", "backward", "update", "buffer"]


class Outcome(StrEnum):
    STABLE = "stable"
    NONFINITE = "nonfinite"
    DIVERGED = "diverged"
    COLLAPSED = "collapsed"
    STALLED = "stalled"
    OOM = "oom"
    ERROR = "error"
    TIMEOUT = "timeout"

    @property
    def failed(self) -> bool:
        """Whether it counts against stability."""
        return self in (Outcome.NONFINITE, Outcome.DIVERGED, Outcome.COLLAPSED)

    @property
    def survived(self) -> bool:
        return self in (Outcome.STABLE, Outcome.STALLED)

    @property
    def is_evidence(self) -> bool:
        return self.failed or self.survived


class Kind(StrEnum):
    """Why a trial was run. The cost is itemised by it."""

    PREFLIGHT = "preflight"
    SEARCH = "search"
    SCOUT = "scout"
    BASELINE = "baseline"
    LONGER = "longer"
    CONFIRM = "confirm"
    FIX = "fix"
    DIAGNOSIS = "diagnosis"

    @property
    def is_search(self) -> bool:
        """Whether the search's budget pays for it."""
        return self in (Kind.SEARCH, Kind.SCOUT)


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    settings: Settings
    seed: int
    steps: int
    job_steps: int
    kind: Kind = Kind.SEARCH
    # Only replays have one, and they are not stored.
    experiment: Experiment | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "experiment"}
        return {**fields, "settings": self.settings.to_dict(), "kind": self.kind.value}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        typed = {"settings": Settings.from_dict(fields["settings"]), "kind": Kind(fields["kind"])}
        return cls(**{**fields, **typed})


@dataclass(kw_only=True)
class TrialResult:
    """What one run showed, judged by itself. Comparing it with others may refine the outcome."""

    outcome: Outcome = Outcome.STABLE
    steps: int = 0
    phase: Phase | None = None
    detail: str = ""
    # A value per step under "loss", "grad_norm" and each watched name. None is not finite.
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    # Sampled [step, value] pairs of slow trends, from runs longer than a trial.
    trends: dict[str, list[list[float]]] = field(default_factory=dict)
    # How much the loss rises when the model's output is made to ignore its own input.
    input_gain: float | None = None
    # Root mean square change of the trained weights, and the share that never changed.
    movement: float | None = None
    unmoved_share: float | None = None
    skipped_updates: int = 0
    seconds: float = 0.0
    step_seconds: float | None = None
    peak_memory_mb: float | None = None
    device: str = ""
    # What a preflight or a diagnosis asked to have looked at.
    findings: dict[str, Any] = field(default_factory=dict)

    @property
    def losses(self) -> list[float]:
        return [value for value in self.curves.get("loss", []) if value is not None]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "outcome": self.outcome.value}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "outcome": Outcome(fields["outcome"])})


@dataclass(frozen=True, kw_only=True, eq=False)
class Trial:
    number: int
    spec: TrialSpec
    result: TrialResult
