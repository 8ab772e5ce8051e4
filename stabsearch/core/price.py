"""What a sweep is expected to cost, as known after its preflight."""

from pydantic import BaseModel


class Stage(BaseModel):
    name: str
    runs: int
    steps: int


class Price(BaseModel):
    """Steps are those of the job's own batch size and model, with evaluation counted."""

    job_steps: int
    budget_share: float | None
    # The budget where the user sets none.
    default_share: float | None = None
    stages: list[Stage]
    steps: int
    # The most that a slow start, or explaining and fixing a failure, may add to that default.
    # One run to confirm a second pick may follow.
    steps_on_top: int = 0
    share_of_job: float
    seconds: float
    # Of each run: building the workload, or starting the script.
    startup_seconds: float
    workers: int
    # The `budget.share` that a sound answer needs.
    least_share: float
