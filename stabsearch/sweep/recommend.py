"""Choose a setting that learns well and keeps a margin, then confirm it on fresh seeds."""

import math
from dataclasses import dataclass
from functools import cached_property

from stabsearch.core.settings import PRECISIONS, Cell, Settings, format_rate, round_down
from stabsearch.core.summary import Conclusion, Horizon, Tally
from stabsearch.core.trial import Kind, Trial
from stabsearch.diagnosis.triage import Diagnostician
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.quality import Quality
from stabsearch.mapping.evidence import Z_95, StabilityMap, Territory
from stabsearch.sweep.confirm import assess, repeat
from stabsearch.sweep.margin import MIN_MARGIN, horizon_of, margin_of, measure_horizon
from stabsearch.sweep.runner import Runner
from stabsearch.sweep.shortlist import shortlist

TRYOUT_LENGTH = 3
RATE_STEP = 2.5
MAX_TRYOUT_RATES = 8
MAX_ATTEMPTS = 4
# Where progress cannot be judged, nothing speaks for a high rate, so the margin is this much wider.
BLIND_MARGIN = 4
_LEARNS_BEST = "The higher rates that were tried learnt less well."


def expected_steps(runner: Runner) -> int:
    """A forecast for the progress bar."""
    plan = runner.plan
    tryouts = 7 * min(TRYOUT_LENGTH * plan.trial_steps, plan.confirm_steps)
    return tryouts + (plan.confirm_runs + 3) * plan.confirm_steps if plan.confirm_runs else 0


def recommend(runner: Runner, territory: Territory, diagnostician: Diagnostician) -> Conclusion:
    plan, stability = runner.plan, StabilityMap(territory, runner.trials)
    cells = shortlist(stability)
    runner.begin("Comparing candidates", expected_steps(runner))
    tryouts = _Tryouts(runner, stability, cells)
    candidates = tryouts.ranked() if cells else []
    reason, attempts = "No setting that was tried both stays stable and learns.", 0
    for settings in candidates:
        runner.begin("Running longer", (plan.confirm_runs + 3) * plan.confirm_steps)
        cell, ceiling = settings.cell, settings.lr
        diagnostician.look_into_suspects()
        if territory.doom_of(cell):
            continue
        horizon = measure_horizon(runner, territory, cell, ceiling)
        # A cell gets two attempts while others wait, since its trouble may not be the rate.
        for _ in range(MAX_ATTEMPTS if settings is candidates[-1] else 2):
            # Whatever the longer runs met may be nothing that a lower rate would cure.
            diagnostician.look_into_suspects()
            if territory.doom_of(cell):
                break
            lr = _rate_with_margin(runner, horizon, ceiling)
            if lr is None or attempts == MAX_ATTEMPTS:
                if not attempts:
                    reason = (
                        "No allowed rate keeps a margin for the job: that would take lr "
                        f"{format_rate(horizon.lr_safe_job)} or less. Lower the range of space.lr."
                    )
                break
            attempts += 1
            steps = plan.confirm_length(cell)
            runner.begin("Confirming", plan.confirm_runs * steps)
            trials = repeat(
                runner,
                territory.judge,
                cell.at(lr),
                Kind.CONFIRM,
                runs=plan.confirm_runs,
                steps=steps,
            )
            attempt = assess(trials, territory.judge(runner.trials), plan.confirm_runs)
            horizon = horizon_of(territory, runner.trials, cell)
            if attempt.passed:
                return Conclusion(
                    status="recommended",
                    reason=_LEARNS_BEST if lr == tryouts.best_rate else "",
                    recommended=attempt.settings,
                    confirmation=Tally(**attempt.model_dump()),
                    margin=margin_of(horizon, lr),
                    horizon=horizon,
                )
            reason = f"No candidate passed its confirmation. In the last attempt {attempt.reason}."
            if not attempt.failures and (attempt.stalled or attempt.lost):
                break  # a lower rate would not help
            ceiling = lr / RATE_STEP
    return Conclusion(reason=reason)


def _rate_with_margin(runner: Runner, horizon: Horizon, ceiling: float) -> float | None:
    rates = runner.plan.rates
    lr = rates.at_most(min(horizon.lr_safe_job, ceiling if rates.values else round_down(ceiling)))
    lowest = rates.bounds[0]
    # The user's lowest rate may not be provably safe and yet be well below the limit.
    if lr is None and lowest <= min(ceiling, (horizon.lr_limit_job or math.inf) / MIN_MARGIN):
        return lowest
    return lr


@dataclass
class _Tryouts:
    """Runs of a few trial lengths, all on one seed, that rank rates and cells by how they learn."""

    runner: Runner
    stability: StabilityMap
    cells: list[Cell]

    def ranked(self) -> list[Settings]:
        trials = self._run([cell.at(self._rate(cell, self.best_rate)) for cell in self.cells])
        quality = self._quality()
        equals = quality.equals_of_best(trials)
        if not equals:
            # These failed late or by chance: the longer runs will find how far down to go.
            return [trial.spec.settings for trial in trials if self._failed(trial)][:1]
        winner = self._quickest(equals)
        others = [t for t in trials if t is not winner and quality.of(t) > -math.inf]
        # If the winner fails its confirmation, a safer precision is the likeliest cure.
        others.sort(
            key=lambda t: (PRECISIONS.index(t.spec.settings.cell.precision), -quality.of(t))
        )
        return [trial.spec.settings for trial in [winner, *others[:1]]]

    def _quickest(self, equals: list[Trial]) -> Trial:
        """Warmup takes no time, so between warmups the one with the higher limit wins."""
        seconds = {trial: trial.result.step_seconds or 0.0 for trial in equals}
        quick = next(
            t for t in equals if seconds[t] <= JUDGING.faster_ratio * min(seconds.values())
        )
        warmup = {"warmup_steps": quick.spec.settings.cell.warmup_steps}
        twins = [
            t for t in equals if t.spec.settings.cell.changed(warmup) == quick.spec.settings.cell
        ]
        return max(twins, key=lambda trial: self.stability.limit(trial.spec.settings.cell)[0])

    def _rate(self, cell: Cell, ceiling: float = math.inf) -> float:
        """The highest rate worth trying in a cell."""
        rates, (limit, deviation) = self.runner.plan.rates, self.stability.limit(cell)
        depth = max(1.3, Z_95 * math.hypot(min(deviation, 1.0), self.stability.model.seed_sd_high))
        lr = min(2 ** (limit - depth), rates.bounds[1])
        if not self.stability.progress_judged:
            baseline = self.runner.plan.baseline
            lr = min(lr, baseline.lr) if baseline else lr / BLIND_MARGIN
        return rates.at_most(min(round_down(lr), ceiling)) or rates.bounds[0]

    @cached_property
    def best_rate(self) -> float:
        """The rate that learns best, or infinity where only stability holds the rate down."""
        cell = self.cells[0]
        if any(judged.adversarial for judged in self.stability.judgements.values()):
            return math.inf
        rates, top = self.runner.plan.rates, self._rate(cell)
        steps_down = [rates.at_most(round_down(top / RATE_STEP**k)) for k in range(1, 30)]
        rungs = list(dict.fromkeys([top, *filter(None, steps_down)]))
        # Quality can fall long before the limit, so the search's best rate is a start too.
        quality = self._quality()
        equals = quality.equals_of_best(list(self.stability.judgements))
        hint = max((trial.spec.settings.lr for trial in equals), default=top)
        wanted = {0, 1, min(range(len(rungs)), key=lambda k: abs(math.log(rungs[k] / hint)))}
        tried: dict[int, Trial] = {}
        best = 0
        while new := sorted(k for k in wanted - tried.keys() if 0 <= k < len(rungs)):
            tried.update(zip(new, self._run([cell.at(rungs[k]) for k in new]), strict=True))
            quality = self._quality()
            best = max(sorted(tried), key=lambda k: quality.of(tried[k]))
            equals = quality.equals_of_best(list(tried.values()))
            if len(tried) >= MAX_TRYOUT_RATES or tried.get(best - 1) in equals:
                break
            if equals:
                wanted |= {best - 1, best + 1}
            elif self._failed(tried[max(tried)]):
                wanted.add(max(tried) + 1)
        return rungs[best] if best else math.inf

    def _run(self, settings: list[Settings]) -> list[Trial]:
        plan = self.runner.plan
        steps = min(TRYOUT_LENGTH * plan.trial_steps, plan.confirm_steps)
        steps = max(steps, *map(plan.trial_length, self.cells))
        return self.runner.run(
            [self.runner.spec(s, Kind.LONGER, steps, "tryout") for s in settings]
        )

    def _quality(self) -> Quality:
        return Quality(self.stability.territory.judge(self.runner.trials))

    def _failed(self, trial: Trial) -> bool:
        return self.stability.territory.judge(self.runner.trials)[trial].outcome.failed
