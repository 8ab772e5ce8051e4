"""`ss.StabilitySearcher`: a sweep's proposer, as a Ray Tune searcher."""

import json
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    distribution_to_json,
    json_to_distribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from ray.tune import Stopper
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch
from ray.tune.utils import flatten_dict
from ray.tune.utils.util import unflatten_dict  # type: ignore[attr-defined]

from stabsearch.core.errors import StabsearchError, refuse_newer_format, suggest
from stabsearch.integrations.optuna.grid import label_of
from stabsearch.integrations.optuna.reports import RATE_NAME, Curves, Watch
from stabsearch.integrations.optuna.sampler import draw, new_seed, propose
from stabsearch.judging.policy import JUDGING
from stabsearch.store.journal import quiet_optuna

FORMAT = 1


@dataclass
class _Run:
    params: dict[str, Any]
    # The metric by iteration.
    reports: list[tuple[int, float]] = field(default_factory=list)
    # "stopped" is Tune's doing: a scheduler's, or that of `stop=` at the run's full length.
    state: Literal["running", "returned", "stopped", "raised"] = "running"
    began: float = field(default_factory=time.time)
    seconds: float = 0.0

    @property
    def length(self) -> int:
        return self.reports[-1][0] if self.reports else 0


class StabilitySearcher(Searcher):
    """The sampler, for Ray Tune.

    Pass its `study` to `ss.from_study` for the map.

    Args:
        seed: Fixes its choices.
        lr: The name of the learning rate in `param_space`.
        metric: The name of the reported loss. By default Tune's own.
        mode: "min" or "max". By default Tune's own.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        lr: str = "lr",
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        self._seed = new_seed() if seed is None else seed
        self._lr = lr
        self._space: dict[str, BaseDistribution] = {}
        # Optuna holds only plain choices. The others go by labels, and no saved state has them.
        self._choices: dict[str, dict[Any, Any]] = {}
        self._objects: set[str] = set()
        self._runs: dict[str, _Run] = {}
        self._watches: dict[str, Watch] = {}
        self._curves = Curves()

    @property
    def study(self) -> optuna.Study:
        """The trials so far, in a new study. Tune tells of no trial that a time limit cuts off, so
        one that has not ended is shown as pruned."""
        with quiet_optuna():
            direction = StudyDirection.MAXIMIZE if self._sign < 0 else StudyDirection.MINIMIZE
            study = optuna.create_study(study_name="Ray Tune", direction=direction)
        study.add_trials(self._trials(unended=TrialState.PRUNED))
        return study

    @property
    def stopper(self) -> Stopper:
        """For `RunConfig(stop=...)`: it ends a trial that has failed, which no searcher can do."""
        return _Stopper(self)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        if not (self._metric and self._mode):
            raise StabsearchError(
                'StabilitySearcher needs the loss\'s name: TuneConfig(metric="loss", mode="min").'
            )
        try:
            with warnings.catch_warnings(action="ignore"):  # of choices that are not plain
                space = OptunaSearch.convert_search_space(config)
        except (ValueError, TypeError) as error:
            raise StabsearchError(
                f"StabilitySearcher cannot read param_space ({str(error).rstrip('.')}). Use "
                "tune.choice, uniform, loguniform, randint or their q forms, outside any list."
            ) from None
        self._choices = {
            name: _labelled(each.choices)
            for name, each in space.items()
            if isinstance(each, CategoricalDistribution)
        }
        plain = {name: CategoricalDistribution([*each]) for name, each in self._choices.items()}
        self._space = space | plain
        self._objects = {name for name, each in plain.items() if each != space[name]}
        nested = [name for name in space if name.endswith(f"/{self._lr}")]
        if self._lr not in space and len(nested) != 1:
            raise StabsearchError(
                f"param_space has no range named {self._lr!r}, such as tune.loguniform(1e-5, 1). "
                f'Give the learning rate\'s name as lr="NAME". {suggest(self._lr, space)}'
            )
        self._lr = self._lr if self._lr in space else nested[0]
        return True

    def suggest(self, trial_id: str) -> dict[str, Any]:
        if not self._space or self._objects - self._choices.keys():
            raise StabsearchError("StabilitySearcher has no space. Give the Tuner a param_space.")
        trials = self._trials(unended=TrialState.RUNNING)
        params = {
            name: draw(self._seed, len(trials), name, each, is_rate=name == self._lr)
            for name, each in self._space.items()
        }
        if trials:
            params |= propose(trials, self._lr, self._sign, self._space, self._curves)
        self._runs[trial_id] = _Run(params)
        own = {name: self._choices.get(name, {}).get(v, v) for name, v in params.items()}
        return dict(unflatten_dict(own))

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._record(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if run := self._runs.get(trial_id):
            # Tune holds back the result at which it stops a trial, and repeats a function's last.
            returned = result and not self._record(trial_id, result)
            if error:
                run.state = "raised"
            else:
                run.state = "returned" if returned else "stopped"

    def save(self, checkpoint_path: str) -> None:
        state = {
            "format": FORMAT,
            "seed": self._seed,
            "lr": self._lr,
            "metric": self._metric,
            "mode": self._mode,
            "space": {name: distribution_to_json(each) for name, each in self._space.items()},
            "objects": sorted(self._objects),
            "runs": {trial_id: asdict(run) for trial_id, run in self._runs.items()},
        }
        Path(checkpoint_path).write_text(json.dumps(state), encoding="utf-8")

    def restore(self, checkpoint_path: str) -> None:
        try:
            state = json.loads(Path(checkpoint_path).read_bytes())
            refuse_newer_format(checkpoint_path, state["format"], FORMAT)
            space = {name: json_to_distribution(each) for name, each in state["space"].items()}
            runs = {trial_id: _Run(**run) for trial_id, run in state["runs"].items()}
        except (ValueError, KeyError, TypeError):
            raise StabsearchError(
                f"{checkpoint_path} is not a StabilitySearcher's state. Give a file that it saved."
            ) from None
        self._seed = state["seed"]
        self._lr = state["lr"]
        self._metric = state["metric"]
        self._mode = state["mode"]
        self._space = space
        self._runs = runs
        self._watches = {}
        self._objects = set(state["objects"])

    @property
    def _sign(self) -> int:
        return -1 if self._mode == "max" else 1

    def _record(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Add the result to its trial's reports, and return whether it is a new one."""
        run = self._runs.get(trial_id)
        value = result.get(self.metric)
        if not run or value is None:
            return False
        step = result.get("training_iteration") or run.length + 1
        is_new = step != run.length
        if step < run.length:  # it has started again, from a checkpoint or from nothing
            self._watches.pop(trial_id, None)
        while run.length >= step:
            run.reports.pop()
        run.reports.append((step, float(value)))
        run.state = "running"
        run.seconds = result.get("time_total_s", 0.0)
        return is_new

    def _has_failed(self, trial_id: str) -> bool:
        watch = self._watches.setdefault(trial_id, Watch(None))
        for step, value in self._runs[trial_id].reports[watch.count :]:
            watch.see(step, self._sign * value)
        return watch.alarm is not None

    def _state_of(self, trial_id: str, longest: int, unended: TrialState) -> TrialState:
        run = self._runs[trial_id]
        if self._has_failed(trial_id):
            return TrialState.PRUNED
        if run.state == "running":
            return unended
        if run.state == "raised":
            return TrialState.FAIL
        is_whole = run.state == "returned" or JUDGING.further_ratio * run.length >= longest
        return TrialState.COMPLETE if is_whole and run.reports else TrialState.PRUNED

    def _trials(self, unended: TrialState) -> list[FrozenTrial]:
        longest = max((run.length for run in self._runs.values()), default=0)
        trials = []
        for number, (trial_id, run) in enumerate(self._runs.items()):
            state = self._state_of(trial_id, longest, unended)
            last = run.reports[-1][1] if run.reports else math.nan
            has_value = state in (TrialState.COMPLETE, TrialState.PRUNED) and not math.isnan(last)
            ended = datetime.fromtimestamp(run.began + run.seconds)
            trial = FrozenTrial(
                number=number,
                trial_id=number,
                state=state,
                value=last if has_value else None,
                datetime_start=datetime.fromtimestamp(run.began),
                datetime_complete=ended if state.is_finished() else None,
                params=run.params,
                distributions=self._space,
                user_attrs={"tune_trial_id": trial_id},
                system_attrs={RATE_NAME: self._lr},
                intermediate_values=dict(run.reports),
            )
            trials.append(trial)
        return trials


def _labelled(choices: Sequence[Any]) -> dict[Any, Any]:
    """Label choices by their text, unless it is shared or holds an address that may change."""
    labels = [label_of(choice) for choice in choices]
    if len(set(labels)) < len(labels) or any(" at 0x" in str(label) for label in labels):
        labels = [f"choice {position}" for position in range(len(choices))]
    return dict(zip(labels, choices, strict=True))


class _Stopper(Stopper):
    """Ends trials by its own watches, since a restored job has it apart from its searcher."""

    def __init__(self, searcher: StabilitySearcher) -> None:
        self._searcher = searcher
        self._watches = dict[str, Watch]()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        value = flatten_dict(result).get(self._searcher.metric)
        step = result["training_iteration"]
        if trial_id not in self._watches or step < self._watches[trial_id].step:
            self._watches[trial_id] = Watch(None)
        loss = None if value is None else self._searcher._sign * float(value)
        return loss is not None and self._watches[trial_id].see(step, loss) is not None

    def stop_all(self) -> bool:
        return False
