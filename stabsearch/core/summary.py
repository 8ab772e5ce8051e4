"""Everything that a report says. Every format renders this, and `report.json` is its fields."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf

from stabsearch.core.settings import Cell, Settings, flattened
from stabsearch.core.trial import Ending, Outcome, TrialResult
from stabsearch.core.worker_reports import Phase

Status = Literal["recommended", "no_stable_setting", "inconclusive"]
Verdict = Literal["go", "marginal", "no_go"]
# Given as a mapping, or as a cell's pairs.
OptimizerValues = Annotated[dict[str, float], BeforeValidator(dict)]


class Tally(BaseModel):
    """Runs of one setting on different seeds."""

    runs: int
    failures: int
    steps: int
    risk_upper_95: float
    stalled: int = 0
    degraded: int = 0
    # Runs that gave no evidence (no start, a hang, no memory), which `runs` leaves out.
    lost: int = 0
    # Runs that came out identical to another, which `runs` leaves out too.
    repeats: int = 0
    nonfinite: int = 0
    crashed: int = 0
    failed_steps: list[int] = []


class Attempt(Tally):
    settings: dict[str, Any]
    passed: bool
    reason: str = ""


class Horizon(BaseModel):
    """One cell's limit at a trial's length, at the longest length tested, and at the job's."""

    cell: dict[str, Any]
    trial_steps: int
    tested_steps: int
    long_runs: int
    # The limits are null where no run failed.
    lr_limit: float | None
    lr_limit_tested: float | None
    lr_limit_job: float | None
    # Null where no run was seen to learn.
    lr_safe_job: float | None
    octaves_per_doubling: float
    extrapolated: bool


class ForecastPoint(BaseModel):
    """The best rate that the runs of one length and size show, and their numbers."""

    steps: int = 0
    size: float | None = None
    batch_size: int | None = None
    lr_best: float
    lr_best_low: float
    lr_best_high: float
    trials: list[int] = []


class SizePoint(BaseModel):
    """What one small size's own runs say about a job of the real length."""

    size: float
    lr_best: float | None = None
    lr_best_low: float | None = None
    lr_best_high: float | None = None
    lr_limit: float | None = None
    lr_limit_low: float | None = None
    lr_limit_high: float | None = None


class Backtest(BaseModel):
    """The largest small size's best rate: as the other sizes predict it, and as it was measured."""

    size: float
    lr_predicted: float
    lr_measured: float
    miss_octaves: float


class Growth(BaseModel):
    """A magnitude that grows with the size, and where its power law puts it at the target."""

    quantity: Literal["activation", "attention_logit"]
    layer: str
    seen: list[float]
    at_target: float


class ScaleForecast(BaseModel):
    param: str
    target: float
    sizes: list[SizePoint]
    # The powers of the size that the best rate and the limit follow, near the target.
    best_slope: float | None = None
    limit_slope: float | None = None
    # False where the points bend, and the interval is wider for it.
    on_a_line: bool = True
    backtest: Backtest | None = None
    growth: list[Growth] = []


class Forecast(BaseModel):
    """Modelled, for the whole job in one cell. The intervals are 90% ones."""

    # Null only for a table that has no column of steps.
    steps: int | None
    params: dict[str, Any]
    cell: dict[str, Any]
    # Null where no loss can rank the rates, as in a GAN.
    lr_best: float | None = None
    lr_best_low: float | None = None
    lr_best_high: float | None = None
    judged_by: Literal["held_out", "training", "reward"] | None = None
    # Null where no run failed.
    lr_limit: float | None = None
    lr_limit_low: float | None = None
    lr_limit_high: float | None = None
    # The rate to stay under for the whole job.
    lr_safe: float | None = None
    # Of the recommendation, or in a check of your config.
    modelled_risk: float | None = None
    # Set where the job repeats its data far more often than any run did.
    epochs: float | None = None
    # Only in answers that release 0.2 stored: a larger share, and the interval's ratio with it.
    more_share: float | None = None
    more_share_ratio: float | None = None
    lengths: list[ForecastPoint] = []
    scale: ScaleForecast | None = None
    # The best guess, where no rate could be confirmed.
    lr_unconfirmed: float | None = None
    # What a table is too thin to show.
    warnings: list[str] = []


class Fix(Tally):
    change: dict[str, Any]
    # Seeds that had failed, and passed with it. `runs` counts the fresh ones.
    retried: int = 0
    # Where it is no fix: what it lacks.
    shortfall: str | None = None
    # The limits of its own cell, and the chance that the job fails with it.
    horizon: Horizon | None = None
    modelled_risk: float | None = None
    # The lines that make the change in a loop of one's own.
    code: str = ""
    # In a rescue: the loss that it reached on the same batches as the others, and its longest run.
    loss: float | None = None
    held_out: bool = False
    # The loss is then the reward, negated.
    by_reward: bool = False
    trial: int | None = None


class BetterRate(BaseModel):
    """Another learning rate, and the two losses after the same steps."""

    lr: float
    loss: float
    own_loss: float
    steps: int
    held_out: bool = False
    # The two losses are then rewards, negated.
    by_reward: bool = False


class BaselineVerdict(Tally):
    settings: dict[str, Any]
    verdict: Verdict
    reason: str
    # The limit at the job's length over the baseline's rate.
    margin: float | None = None
    horizon: Horizon | None = None
    # A lower rate makes the config degraded. A higher one is only a note.
    better: BetterRate | None = None
    fixes: list[Fix] = []
    # Changes that stop the failures, but that we would not launch.
    partial_fixes: list[Fix] = []
    # Axes on which no change alone was enough.
    no_fix: list[str] = []
    # Axes that `budget.share` could not pay to try.
    untried: list[str] = []

    def with_fix(self, fix: Fix) -> Settings:
        return Settings.from_dict(self.settings).changed(flattened(fix.change))


class Diagnosis(BaseModel):
    cause: str
    phase: Phase | None = None
    step: int | None = None
    where: str | None = None
    # With `ranks`: the one on which it arose, unless it did on all.
    rank: int | None = None
    samples: list[int] = []
    fixable_by_settings: bool
    advice: str
    finding: str = ""
    ruled_out: list[str] = []
    # The trial that was replayed, and all that failed in the same way.
    trial: int | None = None
    trials: list[int] = []
    # How many replays of the same seed failed again, of how many.
    reproduced: int = 0
    replays: int = 0
    # Figures and names behind the finding: magnitudes, the source line, file names.
    evidence: dict[str, Any] = {}
    # The cells that it excludes, whatever the learning rate: those with these values, {} for all.
    rules_out: dict[str, Any] | None = None
    command: str | None = None
    steps: int = 0


class DataScan(BaseModel):
    """Samples read, and samples that the model was run on, of `total` where that is known."""

    total: int | None
    scanned: int
    forwarded: int
    share: float | None


class Choice(BaseModel):
    """The value that was taken on an axis with several, and on what ground."""

    axis: str
    value: Any
    basis: Literal["better", "tie", "not_compared"]
    # The other values that ran on the same seed: those that it beat, and those that did as well.
    beat: list[Any] = []
    tied: list[Any] = []


class Conclusion(BaseModel):
    """What a sweep decided. It is stored, and the rest of the summary is computed from trials."""

    status: Status = "inconclusive"
    reason: str = "The sweep has not finished. Run the same command again to carry on."
    recommended: dict[str, Any] | None = None
    confirmation: Tally | None = None
    margin: float | None = None
    horizon: Horizon | None = None
    forecast: Forecast | None = None
    choices: list[Choice] = []
    # Where the budget was too small: a `budget.share` that would do.
    needed_share: float | None = None
    baseline: BaselineVerdict | None = None
    diagnoses: list[Diagnosis] = []
    data_scan: DataScan | None = None
    warnings: list[str] = []
    notes: list[str] = []

    @property
    def offered(self) -> list[Settings]:
        """Every setting that is said to be fit to launch."""
        found = [Settings.from_dict(self.recommended)] if self.recommended else []
        if verdict := self.baseline:
            found += map(verdict.with_fix, verdict.fixes)
            if verdict.verdict == "go":
                found.append(Settings.from_dict(verdict.settings))
        return found

    @property
    def horizons(self) -> dict[Cell, Horizon]:
        """Those of the recommendation, the user's config and its fixes."""
        verdict = self.baseline
        parts: list[Any] = [self, verdict, *verdict.fixes] if verdict else [self]
        stated = (part.horizon for part in parts)
        return {Cell.from_dict(each.cell): each for each in stated if each}

    def recommend(
        self, settings: dict[str, Any], runs: Tally, margin: float | None, horizon: Horizon | None
    ) -> None:
        self.status, self.reason, self.recommended = "recommended", "", settings
        self.confirmation, self.margin, self.horizon = runs, margin, horizon

    def withdraw(self, reason: str) -> None:
        self.status, self.reason = "inconclusive", reason
        self.recommended = self.confirmation = self.margin = self.horizon = None


class RegionEntry(BaseModel):
    warmup_steps: int
    precision: str
    batch_size: int
    params: dict[str, Any]
    optimizer: OptimizerValues = {}
    max_grad_norm: float | None = None
    warmup_start: float = 0.0
    steps: int
    lr_limit: float | None = None
    lr_limit_low: float | None = None
    lr_limit_high: float | None = None
    lr_safe: float | None = None
    lr_safe_job: float | None = None
    lr_limit_job: float | None = None
    job_extrapolated: bool | None = None
    # The band of rates that learn well, and the rate from which runs are degraded.
    lr_good_low: float | None = None
    lr_good_high: float | None = None
    lr_degraded: float | None = None
    band_inferred: bool | None = None
    # Trials in this very cell. With none, its figures are inferred from its neighbours.
    trials: int = 0
    failures: int = 0
    state: Literal["mapped", "none_failed", "no_rate_works", "oom", "error", "untested"] = "mapped"
    reason: str | None = None

    @property
    def cell(self) -> Cell:
        return Cell.of(self)


class TrialRow(BaseModel, Ending):
    number: int
    kind: str
    lr: float
    warmup_steps: int
    precision: str
    batch_size: int
    params: dict[str, Any]
    optimizer: OptimizerValues = {}
    cures: Annotated[dict[str, Any], BeforeValidator(dict)] = {}
    max_grad_norm: float | None
    warmup_start: float
    seed: int
    outcome: Outcome
    steps: int
    planned_steps: int
    phase: Phase | None
    first_loss: float | None
    final_loss: float | None
    skipped_updates: int
    seconds: float
    step_seconds: float | None
    peak_memory_mb: float | None
    device: str
    detail: str
    crashed: bool
    degraded: bool
    held_out_loss: float | None
    miniature: bool
    # `warmup_steps` is the run's own, which may have been shortened. This is the job's.
    job_warmup_steps: int
    result: InstanceOf[TrialResult] = Field(exclude=True)
    # Whether the map counts it as a failure; null where the map leaves it out.
    failed_on_map: bool | None = Field(exclude=True)

    @property
    def settings(self) -> dict[str, Any]:
        return Cell.of(self).at(self.lr).to_dict()

    @property
    def job_cell(self) -> Cell:
        return replace(Cell.of(self), warmup_steps=self.job_warmup_steps)

    @property
    def job_settings(self) -> dict[str, Any]:
        return self.job_cell.at(self.lr).to_dict()


class Cost(BaseModel):
    trials: int
    steps: int
    search_trials: int
    search_steps: int
    preflight_steps: int = 0
    seeds_steps: int = 0
    baseline_steps: int = 0
    longer_steps: int = 0
    confirm_steps: int = 0
    fix_steps: int = 0
    diagnosis_steps: int = 0
    # Of runs that a kill, Ctrl-C or the time limit cut off.
    interrupted_steps: int = 0
    # Samples times parameters, a pass without gradients counting a third, over the job's.
    # Null for a study, which knows no job.
    share_of_job: float | None = None
    seconds: float


class Summary(Conclusion):
    format: int = 1
    source: Literal["sweep", "study"] = "sweep"
    command: Literal["run", "check", "rescue"]
    workload: str
    # The config's `name`, or else the folder's; and when the last trial ended.
    name: str
    date: str | None
    # An earlier command's recommendation that still stands, and that recommended.yaml holds.
    earlier_recommended: dict[str, Any] | None = None
    # Settings that a script or a study does not take. Their values here are only defaults.
    unswept: list[str] = []
    # Of a script that is attached to: the rate that it builds its first optimizer with.
    own_lr: float | None = Field(default=None, exclude=True)
    # How to write settings for the user's script or framework.
    launch_style: dict[str, Any] | None = Field(default=None, exclude=True)
    trial_steps: int
    job_steps: int
    job_samples: int | None = None
    # The longest run that passed with the settings to launch; failing those, the longest of all.
    tested_steps: int = 0
    # The loss says nothing of the model's quality, and the runs have a reward that does.
    by_reward: bool = Field(default=False, exclude=True)
    budget_share: float | None = None
    confirms: bool = Field(default=True, exclude=True)
    # Those of the notes that say how the job that was tested differs from the user's.
    caveats: list[str] = Field(default=[], exclude=True)
    attempts: list[Attempt]
    progress_judged: bool
    outcomes: dict[str, int]
    not_tested: list[str] = []
    environment: dict[str, str]
    cost: Cost
    region: list[RegionEntry]
    trials: list[TrialRow] = Field(exclude=True)

    @property
    def to_launch(self) -> dict[str, Any] | None:
        return self.earlier_recommended or self.recommended

    @property
    def to_launch_or_fix(self) -> dict[str, Any] | None:
        """Where nothing is recommended, the user's config with its first fix.

        A job whose break did not come again goes on as it is.
        """
        if self.command == "rescue" and self.baseline and not self.baseline.fixes:
            is_sound = self.baseline.runs and self.baseline.verdict != "no_go"
            return self.baseline.settings if is_sound else None
        if self.to_launch or not (self.baseline and self.baseline.fixes):
            return self.to_launch
        return self.baseline.with_fix(self.baseline.fixes[0]).to_dict()

    @property
    def exit_code(self) -> int:
        answer = self.baseline.verdict if self.command != "run" and self.baseline else self.status
        return {"recommended": 0, "go": 0, "no_stable_setting": 1, "no_go": 1}.get(answer, 3)
