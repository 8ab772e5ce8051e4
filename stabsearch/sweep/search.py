"""The search: keep the workers busy with the sampler's proposals until the budget is spent."""

import itertools
import math

from stabsearch.core.trial import Kind
from stabsearch.diagnosis.triage import Diagnostician
from stabsearch.mapping.evidence import Territory
from stabsearch.mapping.proposer import BoundarySampler
from stabsearch.sweep.runner import Runner

# A check needs its one limit only roughly: the longer runs refine it where that matters.
CHECK_TRIALS = 7
# The search's share of a time budget, when confirmation is still to come.
TIME_SHARE = 0.3


def search(
    runner: Runner,
    territory: Territory,
    diagnostician: Diagnostician,
    *,
    steps_after: int,
    most: float = math.inf,
) -> None:
    """`steps_after` is the forecast for the later stages, and `most` a cap on the trials."""
    plan, sampler, examined = runner.plan, BoundarySampler(territory), None
    budgeted = bool(plan.budget_steps or plan.budget_trials) and not plan.check
    usual_trials = CHECK_TRIALS if plan.check else round(20 + 8 * len(territory.targets) ** 0.5)
    max_trials = min(most, plan.budget_trials or math.inf)
    enough_trials = math.inf if budgeted else usual_trials * (1 if plan.check else 2)
    max_seconds = (plan.budget_seconds or math.inf) * (TIME_SHARE if plan.confirm_runs else 0.9)
    reported = set(territory.targets)
    while True:
        paid = [trial.result.steps for trial in runner.trials if trial.spec.kind.is_search]
        count = len(paid) + len(runner.running)
        steps_left = (plan.budget_steps or math.inf) - sum(paid)
        expected = (plan.budget_trials or (math.inf if budgeted else usual_trials)) - len(paid)
        forecast = max(0, min(steps_left, expected * plan.trial_steps))
        runner.begin("Searching", int(forecast) + steps_after)
        sampler.refresh(runner.trials)
        if sampler.stability is not examined and diagnostician.suspect(
            examined := sampler.stability
        ):
            while runner.running:
                runner.wait()
            diagnostician.look_into_suspects()
            sampler = BoundarySampler(territory)  # some cells may have been closed
            continue
        # A running trial may last to its end, so all its steps are set aside.
        steps_left -= sum(spec.steps for spec in runner.running.values())
        sharp = not budgeted and len(paid) >= min(10, max_trials) and sampler.is_sharp
        # Starting the workers may have taken the share; a few trials are run regardless.
        late = runner.seconds > max_seconds and count >= 8
        # Nothing can be judged until the ladder has found a run to judge by.
        sharp |= count >= enough_trials * (3 if sampler.climbing else 1)
        settings = None
        if runner.has_free_slot and count < max_trials and not (sharp or late):
            running = [spec.settings for spec in runner.running.values()]
            settings = sampler.propose(runner.trials, running, steps_left)
        if settings:
            real = settings.cell in reported and settings.lr >= plan.rates.bounds[0]
            kind, steps = Kind.SEARCH if real else Kind.SCOUT, plan.trial_length(settings.cell)
            # After a resume the count can come round again, and a seed must not.
            used = {
                spec.seed for spec in [*(t.spec for t in runner.trials), *runner.running.values()]
            }
            specs = (runner.spec(settings, kind, steps, key) for key in itertools.count(count))
            runner.launch(next(spec for spec in specs if spec.seed not in used), sampler)
        elif runner.running:
            runner.wait()
        else:
            return
