"""`ss.DivergencePruner`: the rules of a single run, as an Optuna pruner."""

from itertools import islice
from typing import Any

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState

from stabsearch.core.errors import StabsearchError
from stabsearch.integrations.optuna.evidence import all_trials, sign_of
from stabsearch.integrations.optuna.reports import (
    RATE_NAME,
    Curves,
    Watch,
    as_rate,
    losses_of,
    rate_name,
    usual_start,
)


class DivergencePruner(BasePruner):
    """Prunes a trial whose reported value is NaN or infinite, or has blown up.

    Args:
        pruner: Another pruner, which decides on all other trials.
        lr: The name of the learning rate.
    """

    def __init__(self, pruner: BasePruner | None = None, *, lr: str | None = None) -> None:
        if not isinstance(pruner, BasePruner | None):
            raise StabsearchError(
                f"DivergencePruner wraps an Optuna pruner, and was given {pruner!r}. Pass one such "
                'as optuna.pruners.MedianPruner(), and the learning rate\'s name as lr="NAME".'
            )
        self._pruner = pruner
        self._lr = lr
        # So that a long curve is not judged from its start at every step.
        self._watches: dict[Any, Watch] = {}
        self._curves = Curves()

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        key = study.study_name, trial.number, trial.datetime_start
        sign = sign_of(study)
        watch = self._watches.get(key)
        if watch is None or not _carry_on(watch, trial, sign):
            watch = self._begin(study, trial)
            for report in losses_of(trial, sign):
                watch.see(*report)
        self._watches[key] = watch
        if not watch.alarm:
            # Our sampler asked whether this one fails, and stopping it now would lose the answer.
            waits = watch.is_climbing and RATE_NAME in trial.system_attrs
            return bool(self._pruner and not waits and self._pruner.prune(study, trial))
        if not trial.state.is_finished():
            study._storage.set_trial_user_attr(trial._trial_id, "divergence", watch.alarm.detail)
        return True

    def _begin(self, study: Study, trial: FrozenTrial) -> Watch:
        trials = all_trials(study)
        running = {each.number for each in trials if not each.state.is_finished()}
        self._watches = {key: w for key, w in list(self._watches.items()) if key[1] in running}
        lr = rate_name(trials, self._lr)
        complete = [each for each in trials if each.state is TrialState.COMPLETE]
        start = usual_start(self._curves.of(complete, sign_of(study)), lr)
        own = as_rate(trial.params.get(lr))
        return Watch(start.loss if start and own and own > start.lr else None)


def _carry_on(watch: Watch, trial: FrozenTrial, sign: int) -> bool:
    """Show a watch the reports that are new to it. Return False if one belongs before others."""
    if watch.alarm:
        return True
    reports = trial.intermediate_values
    # Optuna adds each report at the end, so the new ones are read without the rest.
    new = sorted(islice(reversed(reports), max(len(reports) - watch.count, 0)))
    offset = 1 if 0 in reports else 0
    if new and new[0] + offset <= watch.step:
        return False
    for step in new:
        watch.see(step + offset, sign * reports[step])
    return True
