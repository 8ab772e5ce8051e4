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
    """Runs on different seeds that gave evidence."""
    failures: int
    steps: int
    """Their length."""
    risk_upper_95: float
    """The bound on the risk that they prove, at 95% confidence."""
    stalled: int = 0
    degraded: int = 0
    lost: int = 0
    """Runs that gave no evidence, as after a hang. `runs` leaves them out."""
    repeats: int = 0
    """Runs that came out identical to another. `runs` leaves them out too."""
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
    lr_limit: float | None
    """The limit within `trial_steps`. It is null where no run failed."""
    lr_limit_tested: float | None
    """The limit within `tested_steps`."""
    lr_limit_job: float | None
    """The limit for the job."""
    lr_safe_job: float | None
    """The rate to stay under. It is null where no run was seen to learn."""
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
    """Each small size's best rate and limit, for the job's length."""
    best_slope: float | None = None
    """The power of the size that the best rate follows."""
    limit_slope: float | None = None
    on_a_line: bool = True
    """False where the sizes bend, and the intervals are wider for it."""
    backtest: Backtest | None = None
    """The largest small size's best rate, as predicted and as measured."""
    growth: list[Growth] = []
    """Magnitudes that would grow dangerous at the target."""


class Forecast(BaseModel):
    """Modelled, for the whole job in one cell. The intervals are 90% ones."""

    steps: int | None
    """The job's length. It is null only for a table with no such column."""
    params: dict[str, Any]
    cell: dict[str, Any]
    lr_best: float | None = None
    """The best rate. It is null where no loss ranks the rates, as in a GAN."""
    lr_best_low: float | None = None
    lr_best_high: float | None = None
    judged_by: Literal["held_out", "training", "reward"] | None = None
    """`held_out`, `training` or `reward`."""
    lr_limit: float | None = None
    """The limit. It is null where no run failed."""
    lr_limit_low: float | None = None
    lr_limit_high: float | None = None
    lr_safe: float | None = None
    """The rate to stay under. Up to it, a check says go or notes a better rate."""
    modelled_risk: float | None = None
    """The chance that the job fails at the recommended rate, or in a check at yours."""
    epochs: float | None = None
    """Set where the job repeats its data far more often than any run did."""
    # Only in answers that release 0.2 stored: a larger share, and the interval's ratio with it.
    more_share: float | None = None
    more_share_ratio: float | None = None
    lengths: list[ForecastPoint] = []
    """The best rate at each length and size that was run."""
    scale: ScaleForecast | None = None
    lr_unconfirmed: float | None = None
    """The best guess, where nothing was confirmed."""
    # What a table is too thin to show.
    warnings: list[str] = []


class Fix(Tally):
    change: dict[str, Any]
    """The one setting that it changes."""
    retried: int = 0
    """Seeds that had failed, and passed with it."""
    shortfall: str | None = None
    """What a partial fix lacks."""
    horizon: Horizon | None = None
    modelled_risk: float | None = None
    code: str = ""
    """The lines that make the change in a loop of your own."""
    loss: float | None = None
    """In a rescue: what it reached on the same batches as the others. With `by_reward` it is the
    reward, negated."""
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
    """`go`, `marginal` or `no_go`."""
    reason: str
    margin: float | None = None
    """The job's limit over its rate."""
    horizon: Horizon | None = None
    better: BetterRate | None = None
    """Another rate that did clearly better, and the two losses."""
    fixes: list[Fix] = []
    partial_fixes: list[Fix] = []
    """Changes that stop the failures, but are no go."""
    no_fix: list[str] = []
    """Axes on which no change alone was enough."""
    untried: list[str] = []
    """Axes that the budget did not reach."""

    def with_fix(self, fix: Fix) -> Settings:
        return Settings.from_dict(self.settings).changed(flattened(fix.change))


class Diagnosis(BaseModel):
    cause: str
    phase: Phase | None = None
    """`init`, `input`, `forward`, `loss`, `backward`, `update` or `buffer`."""
    step: int | None = None
    where: str | None = None
    """The tensor, module, operation or line."""
    rank: int | None = None
    """The rank on which it arose, unless it did on all."""
    samples: list[int] = []
    """Their indices in the data set."""
    fixable_by_settings: bool
    advice: str
    finding: str = ""
    """What was seen."""
    ruled_out: list[str] = []
    """Explanations that were tested and rejected."""
    trial: int | None = None
    """The trial that was replayed. `trials` are all that failed in the same way."""
    trials: list[int] = []
    reproduced: int = 0
    """How many of the `replays` failed again."""
    replays: int = 0
    evidence: dict[str, Any] = {}
    """The figures behind the finding."""
    rules_out: dict[str, Any] | None = None
    """The cells in which no rate works: those with these values, or with `{}` all."""
    command: str | None = None
    """The command that replays it."""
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
    """`better`, `tie` or `not_compared`."""
    beat: list[Any] = []
    """The other values that it beat. `tied` are those that did as well."""
    tied: list[Any] = []


class Conclusion(BaseModel):
    """What a sweep decided. It is stored, and the rest of the summary is computed from trials."""

    status: Status = "inconclusive"
    """`recommended`, `no_stable_setting` or `inconclusive`, for which `reason` says why."""
    reason: str = "The sweep has not finished. Run the same command again to carry on."
    recommended: dict[str, Any] | None = None
    """The settings. For an attached script, `lr_scale` is the factor on each of its rates."""
    confirmation: Tally | None = None
    margin: float | None = None
    """The job's limit over the recommended rate."""
    horizon: Horizon | None = None
    forecast: Forecast | None = None
    choices: list[Choice] = []
    needed_share: float | None = None
    """Where the budget was too small: a `budget.share` that would do."""
    baseline: BaselineVerdict | None = None
    diagnoses: list[Diagnosis] = []
    data_scan: DataScan | None = None
    """How much of the data was read, and how much the model ran on."""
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
        self.status = "recommended"
        self.reason = ""
        self.recommended = settings
        self.confirmation = runs
        self.margin = margin
        self.horizon = horizon

    def withdraw(self, reason: str) -> None:
        self.status = "inconclusive"
        self.reason = reason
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
    """The length of its trials."""
    lr_limit: float | None = None
    """The limit within that length."""
    lr_limit_low: float | None = None
    lr_limit_high: float | None = None
    lr_safe: float | None = None
    """The rate to stay under for the job; in a study, for a trial. `lr_safe_job` is the same."""
    lr_safe_job: float | None = None
    lr_limit_job: float | None = None
    job_extrapolated: bool | None = None
    """No run of this cell was as long as the job."""
    lr_good_low: float | None = None
    """From here to `lr_good_high`, rates were seen to learn well."""
    lr_good_high: float | None = None
    lr_degraded: float | None = None
    """From here, runs were degraded."""
    band_inferred: bool | None = None
    """Those three were measured in another cell."""
    trials: int = 0
    """Runs in this very cell. With none, its figures are inferred from its neighbours."""
    failures: int = 0
    state: Literal["mapped", "none_failed", "no_rate_works", "oom", "error", "untested"] = "mapped"
    """`mapped`; or, with null figures, `none_failed`, `no_rate_works`, `oom`, `error` or
    `untested`."""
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
    interrupted_steps: int = 0
    """Of runs that a kill, Ctrl-C or the time limit cut off."""
    share_of_job: float | None = None
    """Samples times parameters, over the job's. It is null for a study."""
    seconds: float


class Summary(Conclusion):
    format: int = 1
    source: Literal["sweep", "study"] = "sweep"
    """`sweep`, or `study` for a study's map."""
    command: Literal["run", "check", "rescue"]
    workload: str
    name: str
    """The config's `name`, or else the folder's."""
    date: str | None
    """When the last trial ended."""
    earlier_recommended: dict[str, Any] | None = None
    """An earlier command's settings, where `recommended.yaml` still holds them."""
    unswept: list[str] = []
    """Settings that a script or a study does not take. Their values here are only defaults."""
    # Of a script that is attached to: the rate that it builds its first optimizer with.
    own_lr: float | None = Field(default=None, exclude=True)
    # How to write settings for the user's script or framework.
    launch_style: dict[str, Any] | None = Field(default=None, exclude=True)
    trial_steps: int
    job_steps: int
    job_samples: int | None = None
    tested_steps: int = 0
    """The longest run that passed with the settings to launch, or else the longest of all."""
    # The loss says nothing of the model's quality, and the runs have a reward that does.
    by_reward: bool = Field(default=False, exclude=True)
    budget_share: float | None = None
    # False where `job_steps` is only our default.
    knows_length: bool = Field(default=True, exclude=True)
    # The loss says nothing of the job, and nothing took its place: more of the same will not tell.
    cannot_tell: bool = Field(default=False, exclude=True)
    confirms: bool = Field(default=True, exclude=True)
    # Those of the notes that say how the job that was tested differs from the user's.
    caveats: list[str] = Field(default=[], exclude=True)
    attempts: list[Attempt]
    """Every confirmation that was tried."""
    progress_judged: bool
    """False where no setting's loss fell, so that the answer rests on stability alone."""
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
