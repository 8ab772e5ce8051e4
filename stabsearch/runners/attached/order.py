"""What a worker tells the instrument in a script's processes, and what they report back."""

from dataclasses import dataclass, field

from stabsearch.core.attachment import Imports, Steering
from stabsearch.core.trial import TrialResult, TrialSpec

# Files in the trial's folder. Each process has its own, named by its id, of the last two kinds.
ORDER = "order"
PROGRESS = "progress-"
REPORT = "report-"
# Written among the script's output, where the order of things matters: before and after the
# evaluation that follows a trial's last step.
WAITING_MARK = b"\0stabsearch waits\0"
EVALUATED_MARK = b"\0stabsearch evaluated\0"


@dataclass(frozen=True, kw_only=True)
class Order:
    spec: TrialSpec
    steering: Steering


@dataclass(kw_only=True)
class Report:
    result: TrialResult = field(default_factory=TrialResult)
    # Why the script cannot be attached to.
    refusal: str | None = None
    rank: int = 0
    world_size: int = 1
    # The script goes on, to its next evaluation.
    awaits_evaluation: bool = False
    # The script ended first, and it may have raised.
    has_exited: bool = False
    # And the last loss that it computed was not finite.
    left_a_bad_loss: bool = False
    python: str = ""
    imports: Imports = field(default_factory=list)
