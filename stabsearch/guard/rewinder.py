"""Take a broken job back to a snapshot, and lower its rate if the break comes again.

A break is *sudden* if it came out of a calm loss, so that a bad batch would explain it. It is
*fatal* if it would stop a job that is not rewound.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome
from stabsearch.guard import ranks
from stabsearch.guard.arguments import RewindOptions
from stabsearch.guard.history import History, Rewind
from stabsearch.guard.job_state import JobState
from stabsearch.guard.model_state import Contents
from stabsearch.guard.outside_copies import OutsideCopies
from stabsearch.guard.rates import Rates
from stabsearch.guard.rules import Rules, log
from stabsearch.guard.snapshot_schedule import SnapshotSchedule
from stabsearch.guard.snapshots import Snapshot, Snapshots
from stabsearch.guard.spikes import GradientSpike, RateSpike, harmed_above
from stabsearch.guard.step_reader import StepReader
from stabsearch.guard.unhooked_updates import UnhookedUpdates
from stabsearch.instrument.hooks import is_capturing
from stabsearch.judging.alarm import Alarm

# What would not stop the job is rewound this many times in a row, and then taken as intended.
MILD_TRIES = 3
_NO_HOOKS = "its updates run no hooks, as under a CUDA graph"


class Rewinder:
    def __init__(self, options: RewindOptions, rules: Rules) -> None:
        self._options = options
        self._rules = rules
        self.history = History()
        self.rates = Rates()
        self.snapshots = Snapshots(options.snapshot_dir, options.snapshot_gb)
        self._schedule = SnapshotSchedule(
            self.snapshots, options.snapshot_every, rules, self.history
        )
        self._rate_spike = RateSpike()
        self._gradient_spike = GradientSpike()
        self._started = False

    def watch(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        scaler: Any,
        reader: StepReader,
    ) -> None:
        if not (models and optimizers):
            raise StabsearchError(
                "Rewinding needs the model and a torch optimizer: write "
                "ss.Guard(model, optimizer, scheduler=scheduler, rewind=True)."
            )
        self._job = JobState(models, optimizers, schedulers, scaler)
        self._optimizers = optimizers
        self._reader = reader
        self._device = next((each.device for m in models for each in m.parameters()), None)
        self.rates.watch(optimizers, schedulers)
        self._intended = self.rates.intended()
        self._outside = OutsideCopies(self._job.models, self._device)
        self._unhooked = UnhookedUpdates(optimizers)
        self._started = False

    def hook(self) -> list[RemovableHandle]:
        """Lower the rates for the length of each update, until the hooks are removed."""
        self._unhooked.forget()
        hooks = []
        for optimizer in self._optimizers:
            hooks.append(optimizer.register_step_pre_hook(self._before_update))
            hooks.append(optimizer.register_step_post_hook(self.rates.put_back))
        return hooks

    def state_dict(self) -> dict[str, Any]:
        if self._started:
            self.snapshots.note_checkpoint()
        gradient = self._gradient_spike
        return {
            "rewinds": [asdict(each) for each in self.history.rewinds],
            "tries": self.history.tries,
            "lr_factor": self.rates.factor,
            "lr_caps": list(self.rates.caps),
            "lr_ceilings": list(self.rates.ceilings),
            "held_rates": list(self._rate_spike.held),
            "gradient_peaks": [dict(gradient.peaks), gradient.highest, gradient.steps],
            "name": self.snapshots.name,
            "snapshots": [[each.step, each.trained] for each in self.snapshots.kept],
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take up a saved state. None is that of a guard that did not rewind."""
        state = state or Rewinder(self._options, self._rules).state_dict()
        # All is read before anything changes, so that a state which is refused does no harm.
        rewinds = [Rewind(**each) for each in state["rewinds"]]
        tries = int(state["tries"])
        factor = float(state["lr_factor"])
        caps = list(state["lr_caps"])
        ceilings = list(state["lr_ceilings"])
        rate_spike = RateSpike(state["held_rates"])
        peaks, highest, steps = state["gradient_peaks"]
        gradient_spike = GradientSpike(dict(peaks), highest, steps)
        name = state["name"]
        kept = [Snapshot(step=step, trained=trained) for step, trained in state["snapshots"]]

        self.history.rewinds[:] = rewinds
        self.history.tries = tries
        self.rates.put_back()
        self.rates.factor = factor
        self.rates.caps = caps
        self.rates.ceilings = ceilings
        self._rate_spike = rate_spike
        self._gradient_spike = gradient_spike
        self.snapshots.name = name
        self.snapshots.kept = kept
        self._started = False

    def _before_update(self, optimizer: Optimizer, *arguments: object) -> None:
        if is_capturing():
            return
        steps = self._rules.steps
        self.rates.put_back()  # one optimizer's step may be nested in another's
        if not self._started:
            self._start(steps)
        self._unhooked.see_hook(optimizer)
        self._job.before_update()
        self._rate_spike.see_rates(steps + 1, self.rates.lower(steps + 1))

    def end_step(self, loss: float | None, alarm: Alarm | None, *, was_calm: bool) -> Alarm | None:
        """Go back for `alarm` or for lesser harm, or else go on. Return the alarm on giving up."""
        step = self._rules.steps
        if not self._started:  # the update was skipped, or ran no hooks
            self._start(step - 1)
        self._unhooked.end_step()
        if self._unhooked.found and self.rates.is_lowered:
            self.rates.stop_lowering()
            self._rules.warn(f"the job's learning rate is no longer lowered: {_NO_HOOKS}")
        if alarm:
            return self._recover(alarm, is_sudden=was_calm, is_fatal=True)
        if self.history.follows_a_rewind(step) and (harm := self._outside.lasting_harm()):
            return Alarm(Outcome.NONFINITE, harm, self.history.rewinds[-1].first_bad_step)
        if self._rules.model and loss is not None and math.isfinite(loss):
            if spike := self._find_spike(step, loss):
                return self._recover(spike, is_sudden=True, is_fatal=False)
            if damage := self._rules.damage():
                return self._recover(damage, is_sudden=was_calm, is_fatal=False)
        self._go_on(step)
        return None

    @torch.no_grad()
    def _start(self, step: int) -> None:
        """Take the first snapshot. A checkpoint may still be loaded after the guard is made."""
        self._rate_spike.allow(self._intended)
        self._rate_spike.allow(self.rates.intended())
        self.snapshots.start(self._job, self._device)
        self._started = True
        self._unhooked.forget()
        self._outside.start(step)
        self._schedule.take_first(step, self.rates.scheduled())

    def _go_on(self, step: int) -> None:
        """Take a snapshot if one is due, and the job is calm."""
        self._schedule.announce()
        is_calm = self._rate_spike.since is None and self._rules.is_calm()
        self._outside.see_step(step, is_calm=is_calm)
        if not is_calm or step < self._schedule.due:
            return
        if warning := self._outside.first_warning():
            self._rules.warn(warning)
        self.snapshots.plan()
        self._schedule.take(step, self.rates.scheduled())

    def _find_spike(self, step: int, loss: float) -> Alarm | None:
        detector = self._rules.detector
        if detector.may_rise:
            return None
        is_just_capped = self.rates.caps and self.history.follows_a_rewind(step)
        if is_just_capped and loss > harmed_above(detector):
            # Sound weights do as badly, so the data changed with the rate: a new stage.
            self.rates.caps = []
            self._rate_spike.held = self._rate_spike.leapt_to
        of_gradient = self._gradient_spike.see(step, loss, detector, self._optimizers, self._device)
        return self._rate_spike.see(detector, at_once=of_gradient is not None) or of_gradient

    def _recover(self, alarm: Alarm, *, is_sudden: bool, is_fatal: bool) -> Alarm | None:
        """Try to go back, and return the alarm that then stands."""
        rules = self._rules
        held_rate = None
        if alarm.step is not None and alarm.step == rules.review.sliding_since:
            is_sudden = False
            if rules.review.findings.rate_climbed:
                held_rate = rules.review.held_rate
        if alarm.step is None and not is_sudden:  # a NaN is often the end of a blow-up
            alarm = replace(alarm, step=rules.detector.suspect_since or rules.overflows.since)
        obstacle = self._go_back(alarm, held_rate, is_sudden=is_sudden, is_fatal=is_fatal)
        if obstacle is None:
            spoilt = self._reader.read_restored()
            name = ranks.first_reason(spoilt, self._device)
            if name is None:
                return None
            obstacle = f"no snapshot has a finite {name}"
        elif not is_fatal:
            self._go_on(rules.steps)
            return None
        return replace(alarm, detail=f"{alarm.detail}, and {obstacle}")

    def _go_back(
        self, alarm: Alarm, held_rate: float | None, *, is_sudden: bool, is_fatal: bool
    ) -> str | None:
        """Choose a snapshot and restore it, or return the reason to give up.

        `held_rate` is given where the job broke because its rate climbed past that.
        """
        step = self._rules.steps
        history = self.history
        lost = self.snapshots.drop_unusable()
        if is_fatal and (reached := self._outside.reached_by_the_break(is_sudden=is_sudden)):
            return reached
        is_graphed = ranks.on_any(self._unhooked.found, self._device)
        leapt_at = self._rate_spike.since
        first_bad = min(alarm.step or step, leapt_at or step)

        # A NaN out of a calm is still the data's. Any other break may have begun with that rise.
        before_rise = None if is_sudden and is_fatal else self._schedule.before_the_rise(step)
        if before_rise:
            is_sudden = False
        tries = history.tries + 1 if history.is_repeat(step, is_sudden=is_sudden) else 1
        if tries > self._options.max_rewinds or (tries > MILD_TRIES and not is_fatal):
            reason = f"it broke again after {history.tries} rewinds in a row"
            return f"{reason}, at an unchanged rate: {_NO_HOOKS}" if is_graphed else reason
        trusted = self._schedule.trusted(first_bad)
        if not trusted and lost:
            return f"no snapshot from before the break holds {lost}, which has changed since"
        if not trusted:
            return "no snapshot is older than the break"

        # Weights that had been sound for a while broke on their first batch: it is the data.
        is_data = is_sudden and history.follows_a_rewind(first_bad)
        blames_rate = tries > 1 and not is_data and leapt_at is None
        snapshot = trusted[-1]
        if before_rise:
            snapshot = min(before_rise, snapshot, key=lambda each: each.step)
        elif blames_rate and len(trusted) > 1:
            snapshot = trusted[-2]
        contents = self.snapshots.load(snapshot)

        if self.rates.exist and not is_graphed:
            if leapt_at is not None:
                self.rates.caps = list(self._rate_spike.held)
            elif blames_rate:
                self.rates.factor /= 2
                if not is_sudden:  # or two bad batches could end a warmup
                    self.rates.stop_climbing(contents["rates"])
            elif held_rate is not None:
                self.rates.hold(contents["rates"], held_rate)
        rewind = Rewind(
            step=step,
            to_step=snapshot.step,
            first_bad_step=first_bad,
            steps_lost=history.trained(step) - snapshot.trained,
            reason=alarm.detail,
            lr_factor=self.rates.factor,
            lr_cap=max(self.rates.ceilings or self.rates.caps, default=None),
        )
        history.tries = tries
        self._restore(rewind, contents, is_graphed=is_graphed)
        return None

    def _restore(self, rewind: Rewind, contents: Contents, *, is_graphed: bool) -> None:
        # The user's loop will not set that rate again, so the schedule must not undo it.
        by_hand = self.rates.were_set_by_hand(after=rewind.to_step)
        with_schedule = not by_hand and self._job.counts_steps(contents, rewind.steps_lost)
        self._job.restore(contents, with_schedule=with_schedule, is_graphed=is_graphed)
        self._rules.go_back(contents["monitor"], rewind.to_step)
        self._schedule.see_rewind(rewind.step, rewind.to_step)
        self._unhooked.forget()
        self._gradient_spike.forget()
        self._rate_spike.since = None
        self.history.rewinds.append(rewind)
        if ranks.is_first():
            log.warning("stabsearch: %s", rewind)
