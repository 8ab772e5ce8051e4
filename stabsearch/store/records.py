"""What the journal holds beside the plan and the conclusion, in format 1."""

from dataclasses import dataclass
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.core.command import COMMAND_DEVICE
from stabsearch.core.settings import Settings
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, Outcome, Trial, TrialResult, TrialSpec

# Fields of a result that are kept under "findings", the only key that format 1 leaves open.
_FINDINGS = (
    "where",
    "rank",
    "crashed",
    "message",
    "warnings",
    "loss_scale_collapsed",
    "losses_before",
    "losses_after",
    "ended_early",
    "stopped_early",
    "counted_losses_as_steps",
    "competing_losses",
    "held_out_losses",
    "extra_steps",
    "parameters",
    "trend_layers",
    "nonfinite",
    "logged_steps",
)
_SPEC_FINDINGS = ("miniature", "warmup_scale")
_NOT_STORED = (
    "experiment",
    "worker_lost",
    "killed",
    "validation",
    "startup_seconds",
    "opened_files",
    "rehearsal",
    "replay",
    "scan",
    "audit",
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
    miniatures: bool = False
    ranks: int = 1


def record_of(trial: Trial) -> dict[str, Any]:
    spec, result = (
        {name: value for name, value in vars(part).items() if name not in _NOT_STORED}
        for part in (trial.spec, trial.result)
    )
    spec["settings"] = trial.spec.settings.to_dict()
    result["findings"] = {name: result.pop(name) for name in _FINDINGS}
    result["findings"] |= {name: spec.pop(name) for name in _SPEC_FINDINGS}
    return {"spec": spec, "result": result}


def trial_of(number: int, record: dict[str, Any]) -> Trial:
    spec, result = dict(record["spec"]), dict(record["result"])
    spec |= {"settings": Settings.from_dict(spec["settings"]), "kind": Kind(spec["kind"])}
    result |= result.pop("findings") | {"outcome": Outcome(result["outcome"])}
    spec |= {name: result.pop(name) for name in _SPEC_FINDINGS if name in result}
    if "where" not in result:  # release 0.1 has these two in its message alone
        name = result["detail"].partition(" in ")[2].removeprefix("the gradient of ")
        result["where"] = name if result["phase"] else None
        result["loss_scale_collapsed"] = (
            bool(result["skipped_updates"]) and "scale" in result["detail"]
        )
    if "nonfinite" not in result:
        result |= _logging_of(result)
    return Trial(number=number, spec=TrialSpec(**spec), result=TrialResult(**result))


def _logging_of(result: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 did not say. Our loop logs each step's norm, and a script logs evenly."""
    curves, steps = result["curves"], result["steps"]
    if result["device"] != COMMAND_DEVICE:
        bad = [
            position for position, norm in enumerate(curves.get("grad_norm", [])) if norm is None
        ]
        return {"nonfinite": {"grad_norm": bad} if bad else {}}
    count = len(curves.get("loss", []))
    return {"logged_steps": [round(steps * n / count) for n in range(1, count + 1)]}
