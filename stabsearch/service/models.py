"""What the API takes and gives. The OpenAPI schema is made from these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stabsearch.config.values import Count
from stabsearch.core.errors import StabsearchError
from stabsearch.core.progress import Progress

State = Literal["queued", "running", "done", "failed", "cancelled"]
Kind = Literal["run", "check", "rescue"]
Overrides = dict[str, Any]


class Refusal(StabsearchError):
    """A request that is turned down, with the HTTP status that says why."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(BaseModel):
    detail: str


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid")

    set: Overrides = Field(
        default={}, description="Config keys to override.", examples=[{"budget.steps": 2000}]
    )


class Submission(Extension):
    workload: str = Field(max_length=100)
    kind: Kind = "run"
    within: Count | None = Field(
        default=None, description="For a rescue: the job broke within this many steps."
    )
    name: str = Field(default="", max_length=100, description="A label for the list.")


class Sweep(BaseModel):
    id: str
    name: str
    workload: str
    kind: Kind
    within: int | None = None
    set: Overrides
    state: State
    position: int | None = Field(description="Its place in the queue, from 1, while it waits.")
    submitted: str
    started: str | None
    ended: str | None
    gpus: list[str]
    answer: str | None = Field(description="Once done: a run's status, or else the verdict.")
    exit_code: int | None = Field(description="Once ended: what its command would exit with.")
    error: str | None
    progress: Progress | None = None
    earlier_answer: str | None = Field(
        default=None, description="Its last answer, while an extension has not given a new one."
    )
    extension_refused: str | None = Field(
        default=None, description="Why its last extension was not run, which left it as it was."
    )

    @property
    def title(self) -> str:
        return self.name or f"{self.workload} {self.id}"

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class Extended(Sweep):
    adds: str = Field(description="What the extension will run, in words.")


class Page(BaseModel):
    sweeps: list[Sweep]
    next: int | None = Field(description="The `cursor` of the next, older page.")


class WorkloadInfo(BaseModel):
    name: str
    settings: Overrides = Field(description="Each key that a request may set, with its default.")


class FormField(BaseModel):
    key: str
    label: str
    help: str
    default: str
    # The others are folded away.
    usual: bool


class Limits(BaseModel):
    body_bytes: int = 65_536
    steps: int = 1_000_000
    seconds: int = 7 * 86_400
    cells: int = 2_000
    rates: int = 200
    batch_size: int = 65_536
    queue: int = 100
    connections: int = 512
    streams: int = 200
    request_seconds: int = 10


class Catalogue(BaseModel):
    workloads: list[WorkloadInfo]
    limits: Limits
