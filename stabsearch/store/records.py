"""What the journal holds beside the plan and the conclusion."""

from dataclasses import dataclass
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.core.settings import Settings
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, Outcome, Trial, TrialResult, TrialSpec

_NOT_STORED = (
    "experiment",
    "worker_lost",
    "killed",
    "validation",
    "startup_seconds",
    "opened_files",
    "dry_run",
    "optimizers",
    "replay",
    "scan",
    "audit",
    "own",
    "asks_what_is_declared",
    "declared",
    "survey",
    "libraries",
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """What `diagnose` needs to find the workload again."""

    config: dict[str, Any]
    base_dir: str
    in_memory: bool
    # The config's own file, which has the secrets that `config` holds masked.
    file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Stamp:
    """A file's state. One that is too large to read has no digest."""

    size: int
    modified_ns: int
    digest: str | None


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A finished command's conclusion, and the question that it answers."""

    plan: Plan
    conclusion: Conclusion
    # Trials from this number on came after it.
    next_trial: int
    job_cell: dict[str, Any] | None = None
    # Whether every stage ran, so that the same command has nothing to add.
    is_whole: bool = True


@dataclass(frozen=True, kw_only=True)
class Definition:
    """What a sweep's trials have in common. `source` has a digest of each part of the factory."""

    fingerprint: str
    source: dict[str, str]
    trial_steps: int
    job_steps: int
    job_steps_given: bool
    job_samples: int | None = None
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class Spent:
    """The time that commands took, and the work that was interrupted and so is in no trial."""

    seconds: float = 0.0
    steps: int = 0
    # As samples times parameters.
    cost: float = 0.0

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(
            seconds=self.seconds + other.seconds,
            steps=self.steps + other.steps,
            cost=self.cost + other.cost,
        )


def record_of(trial: Trial) -> dict[str, Any]:
    spec, result = (
        {name: value for name, value in vars(part).items() if name not in _NOT_STORED}
        for part in (trial.spec, trial.result)
    )
    spec["settings"] = trial.spec.settings.to_dict()
    return {"spec": spec, "result": result}


def trial_of(number: int, record: dict[str, Any]) -> Trial:
    spec = dict(record["spec"])
    spec["settings"] = Settings.from_dict(spec["settings"])
    spec["kind"] = Kind(spec["kind"])
    result = record["result"] | {"outcome": Outcome(record["result"]["outcome"])}
    return Trial(number=number, spec=TrialSpec(**spec), result=TrialResult(**result))
