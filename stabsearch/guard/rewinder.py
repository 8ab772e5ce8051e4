"""When to take a snapshot, and where to go back to when the job breaks."""

import itertools
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome
from stabsearch.guard import ranks
from stabsearch.guard.arguments import RewindOptions
from stabsearch.guard.job_state import JobState
from stabsearch.guard.outside_copies import ADVICE, OutsideCopies
from stabsearch.guard.rates import Rates
from stabsearch.guard.snapshots import Snapshot, Snapshots
from stabsearch.guard.spikes import GradientSpike, RateSpike, harmed_above
from stabsearch.guard.unhooked_updates import UnhookedUpdates
from stabsearch.instrument.hooks import is_capturing
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector

# A snapshot is trusted once the job has stayed sound this many steps beyond it.
TRUST_STEPS = 10
# Snapshots are a fiftieth of the job so far apart, within these bounds.
SHORTEST, LONGEST, PARTS = 25, 500, 50
# A break that is no bad batch is a repeat within this many steps of the last rewind.
REPEAT_STEPS = 1000
# What would not stop the job is rewound this many times in a row, and then taken as intended.
MILD_TRIES = 3

_COPY = "a copy of the weights that the guard was not given"
_NO_HOOKS = "its updates run no hooks, as under a CUDA graph"

log = logging.getLogger("stabsearch")


@dataclass(frozen=True, kw_only=True)
class Rewind:
    """At `step` the job was put back to where it was at `to_step`."""

    step: int
    to_step: int
    first_bad_step: int
    steps_lost: int
    reason: str
    # From here on, the scheduled learning rate is held to `lr_cap` and multiplied by `lr_factor`.
    lr_factor: float
    lr_cap: float | None

    def __str__(self) -> str:
        capped = (
            "" if self.lr_cap is None else f" The learning rate is capped at {self.lr_cap:.3g}."
        )
        lowered = f" The learning rate is now {self.lr_factor:g} times the scheduled one."
        return (
            f"rewound from step {self.step} to step {self.to_step}, losing {self.steps_lost} "
            f"steps: {self.reason}.{capped}{lowered if self.lr_factor < 1 else ''}"
        )


class Judge(Protocol):
    steps: int

    @property
    def risen_since(self) -> int | None:
        """Where a rise began that was only warned of, and has not come back."""

    @property
    def sliding_since(self) -> int | None:
        """Where a rise began that the job has not learnt from since, however long ago."""

    def rules(self) -> dict[str, Any]:
        """What they remember, which goes back with the weights."""

    def warn(self, concern: str) -> None: ...


class Rewinder:
    def __init__(self, options: RewindOptions) -> None:
        self._options = options
        self._trust_steps = min(TRUST_STEPS, options.snapshot_every or TRUST_STEPS)
        self._snapshots = Snapshots(options.snapshot_dir, options.snapshot_gb)
        self.rewinds: list[Rewind] = []
        self._tries = 0
        self._rate_spike = RateSpike()
        self._gradient_spike = GradientSpike()
        self._rates = Rates([], [])
        self._hooks: list[Any] = []
        self._started = False
        self._announced = False
        self._was_calm = True
        # The last step whose rate none of the given schedulers had set.
        self._set_by_hand = -1
        self._is_failing_to_write = False

    def watch(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        scaler: Any,
        judge: Judge,
    ) -> None:
        if not (models and optimizers):
            raise StabsearchError(
                "Rewinding needs the model and a torch optimizer: write "
                "ss.Guard(model, optimizer, scheduler=scheduler, rewind=True)."
            )
        self.unhook()
        self._job = JobState(models, optimizers, schedulers, scaler)
        self._judge = judge
        self._device = next((each.device for m in models for each in m.parameters()), None)
        earlier = self._rates
        self._rates = Rates(optimizers, schedulers)
        self._rates.factor = earlier.factor
        self._rates.caps = earlier.caps
        self._rates.ceilings = earlier.ceilings
        self._gradient_spike.watch(optimizers, self._device)
        self._intended = self._rates.intended()
        self._optimizers = optimizers
        self._outside = OutsideCopies(self._job.models)
        self._unhooked = UnhookedUpdates(optimizers)
        self._started = False

    def hook(self) -> None:
        self._unhooked.forget()
        for each in self._optimizers:
            self._hooks.append(each.register_step_pre_hook(self._before_update))
            self._hooks.append(each.register_step_post_hook(self._rates.put_back))

    def unhook(self) -> None:
        self._rates.put_back()
        while self._hooks:
            self._hooks.pop().remove()

    def release(self) -> None:
        self._snapshots.release()

    def finish(self) -> None:
        self._snapshots.finish()

    def state_dict(self) -> dict[str, Any]:
        if self._started:
            self._snapshots.note_checkpoint()
        gradient = self._gradient_spike
        return {
            "rewinds": [asdict(each) for each in self.rewinds],
            "tries": self._tries,
            "lr_factor": self._rates.factor,
            "lr_caps": list(self._rates.caps),
            "lr_ceilings": list(self._rates.ceilings),
            "held_rates": list(self._rate_spike.held),
            "gradient_peaks": [dict(gradient.peaks), gradient.highest, gradient.steps],
            "name": self._snapshots.name,
            "snapshots": [[each.step, each.trained] for each in self._snapshots.kept],
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """None is the state of a guard that did not rewind."""
        state = state or Rewinder(self._options).state_dict()
        rewinds = [Rewind(**each) for each in state["rewinds"]]
        kept = [Snapshot(step=step, trained=trained) for step, trained in state["snapshots"]]
        tries = int(state["tries"])
        factor = float(state["lr_factor"])
        name = state["name"]
        caps, ceilings, held = (list(state[k]) for k in ("lr_caps", "lr_ceilings", "held_rates"))
        peaks, highest, steps = state["gradient_peaks"]
        # All is read before anything changes, so that a state which is refused does no harm.
        gradient = self._gradient_spike
        rates = self._rates
        gradient.peaks = dict(peaks)
        gradient.highest = highest
        gradient.steps = steps
        gradient.forget()
        rates.put_back()
        rates.factor = factor
        rates.caps = caps
        rates.ceilings = ceilings
        self._rate_spike = RateSpike()
        self._rate_spike.held = held
        self.rewinds[:] = rewinds
        self._tries = tries
        self._snapshots.kept = kept
        self._snapshots.name = name
        self._started = False

    def end_step(self) -> None:
        """Stop claiming a lower rate once the updates turn out to bypass it."""
        if not self._started:  # the update was skipped, or ran no hooks
            self._start(self._judge.steps - 1)
        self._unhooked.end_step()
        if self._unhooked.found and self._rates.is_lowered:
            self._rates.stop_lowering()
            self._judge.warn(f"the job's learning rate is no longer lowered: {_NO_HOOKS}")

    def lasting_harm(self, step: int) -> Alarm | None:
        """One step after a rewind, what is still not finite is no temporary of the broken step."""
        if not self.rewinds or step != self.rewinds[-1].step + 1:
            return None
        if not self._on_any_rank(self._outside.are_spoilt(only_lasting=False)):
            return None
        detail = f"{_COPY} is not finite. {ADVICE}"
        return Alarm(Outcome.NONFINITE, detail, self.rewinds[-1].first_bad_step)

    def see(self, step: int, loss: float, monitor: Detector) -> Alarm | None:
        """A spike that is worth going back for."""
        if monitor.may_rise:
            return None
        is_first = bool(self._rates.caps and self.rewinds) and step == self.rewinds[-1].step + 1
        if is_first and loss > harmed_above(monitor):
            # Sound weights do as badly, so the data changed with the rate: a new stage.
            self._rates.caps = []
            self._rate_spike.held = self._rate_spike.leapt_to
        if alarm := self._gradient_spike.see(step, loss, monitor):
            self._gradient_spike.forget()
        return self._rate_spike.see(monitor, at_once=alarm is not None) or alarm

    def after_step(self, step: int, is_calm: Callable[[], bool]) -> None:
        if not self._announced:  # the optimizer now has its state
            self._announced = True
            self._snapshots.plan()
            self._snapshots.require_room()
            if ranks.is_first():
                print(
                    f"stabsearch: rewinding is on, with {self._snapshots.describe()}.",
                    file=sys.stderr,
                )
        if self._rate_spike.since is not None or not is_calm():
            # A copy that changes from here on takes in weights that may be broken.
            if self._was_calm and step >= self._looked_at + SHORTEST:
                self._look_outside(step)
            self._was_calm = False
            return
        self._was_calm = True
        if step >= self._due:
            if not self._has_looked_for_a_copy:
                self._warn_of_a_copy()
            self._snapshots.plan()
            self._take(step)

    def _look_outside(self, step: int) -> None:
        self._outside.look()
        self._looked_at = step

    def _warn_of_a_copy(self) -> None:
        self._has_looked_for_a_copy = True
        if self._on_any_rank(self._outside.have_moved()):
            self._judge.warn(
                f"{_COPY} changes in training, so a break that reaches it stops the job. {ADVICE}"
            )

    def _take(self, step: int) -> None:
        trained = self._trained(step)
        every = self._options.snapshot_every or min(max(trained // PARTS, SHORTEST), LONGEST)
        reach = max(REPEAT_STEPS, 8 * every)
        notes = {"monitor": self._judge.rules(), "rates": self._rates.scheduled()}
        spared = self._before_the_slide() or self._before_the_rise(step)
        problem = self._snapshots.take(step, trained, notes, reach=reach, spared=spared)
        if problem and not self._is_failing_to_write:
            self._judge.warn(f"a snapshot could not be written, and the job goes on: {problem}")
        self._is_failing_to_write = problem is not None
        if self.rewinds:  # another bad batch may be near
            every = min(every, max(TRUST_STEPS, step - self.rewinds[-1].step))
        self._due = step + every

    def go_back(
        self, step: int, alarm: Alarm, *, is_sudden: bool, is_fatal: bool, held_rate: float | None
    ) -> dict[str, Any] | str:
        """What the rules remembered back there, or the reason to give up.

        `is_sudden` is for a break out of a calm loss, which a bad batch would explain. What is not
        fatal and keeps coming back may be meant, and is soon let go. `held_rate` is given where the
        job broke because its rate climbed past that.
        """
        lost = self._snapshots.drop_unusable()
        if is_fatal and self._has_reached_a_copy(is_sudden):
            return f"the break has reached {_COPY}. {ADVICE}"
        is_graphed = self._on_any_rank(self._unhooked.found)
        can_lower = self._rates.exist and not is_graphed
        first_bad = min(alarm.step or step, self._rate_spike.since or step)
        # A NaN out of a calm is still the data's. Any other break may have begun with that rise.
        before_rise = None if is_sudden and is_fatal else self._before_the_rise(step)
        is_sudden &= before_rise is None
        tries = self._tries + 1 if self._is_repeat(step, is_sudden) else 1
        if tries > min(self._options.max_rewinds, math.inf if is_fatal else MILD_TRIES):
            reason = f"it broke again after {self._tries} rewinds in a row"
            return f"{reason}, at an unchanged rate: {_NO_HOOKS}" if is_graphed else reason
        trusted = self._trusted(first_bad)
        if not trusted and lost:
            return f"no snapshot from before the break holds {lost}, which has changed since"
        if not trusted:
            return "no snapshot is older than the break"
        # Weights that had been sound for a while broke on their first batch: it is the data.
        is_data = bool(self.rewinds) and first_bad == self.rewinds[-1].step + 1 and is_sudden
        is_lowered = tries > 1 and not is_data and self._rate_spike.since is None
        snapshot = before_rise or trusted[max(0, len(trusted) - 1 - is_lowered)]
        if snapshot.step > trusted[-1].step:
            snapshot = trusted[-1]
        if can_lower and self._rate_spike.since is not None:
            self._rates.caps = list(self._rate_spike.held)
        elif can_lower and held_rate is not None and not is_lowered:
            self._rates.hold(self._snapshots.load(snapshot)["rates"], held_rate)
        elif can_lower and is_lowered:
            self._rates.factor /= 2
            if not is_sudden:  # or two bad batches could end a warmup
                self._rates.stop_climbing(self._snapshots.load(snapshot)["rates"])
        self._tries = tries
        self._rate_spike.since = None
        return self._restore(snapshot, step, first_bad, alarm.detail, is_graphed)

    def _has_reached_a_copy(self, is_sudden: bool) -> bool:
        has_followed = not is_sudden and not self._was_calm and self._outside.have_moved()
        return self._on_any_rank(has_followed or self._outside.are_spoilt(only_lasting=True))

    def _on_any_rank(self, is_so: bool) -> bool:
        return ranks.mean([is_so], self._device)[0] > 0

    def _restore(
        self, snapshot: Snapshot, step: int, first_bad: int, reason: str, is_graphed: bool
    ) -> dict[str, Any]:
        contents = self._snapshots.load(snapshot)
        steps_lost = self._trained(step) - snapshot.trained
        # The user's loop will not set that rate again, so the schedule must not undo it.
        by_hand = self._set_by_hand > snapshot.step or self._rates.are_set_by_hand()
        with_schedule = not by_hand and self._job.counts_steps(contents, steps_lost)
        self._job.restore(contents, with_schedule=with_schedule, is_graphed=is_graphed)
        self._unhooked.forget()
        self._gradient_spike.forget()
        self._snapshots.drop_after(snapshot.step)
        rewind = Rewind(
            step=step,
            to_step=snapshot.step,
            first_bad_step=first_bad,
            steps_lost=steps_lost,
            reason=reason,
            lr_factor=self._rates.factor,
            lr_cap=max(self._rates.ceilings or self._rates.caps, default=None),
        )
        self.rewinds.append(rewind)
        self._due = step + self._trust_steps
        if ranks.is_first():
            log.warning("stabsearch: %s", rewind)
        monitor: dict[str, Any] = contents["monitor"]
        return monitor

    def _before_the_rise(self, step: int) -> Snapshot | None:
        since = self._judge.risen_since
        trusted = self._trusted(since) if since and step - since <= REPEAT_STEPS else []
        return trusted[-1] if trusted else None

    def _before_the_slide(self) -> Snapshot | None:
        since = self._judge.sliding_since
        trusted = self._trusted(since) if since else []
        return trusted[-1] if trusted else None

    def _trusted(self, first_bad: int) -> list[Snapshot]:
        """The job's start, and a snapshot that was gone back to, need no more proof."""
        kept = [each for each in self._snapshots.kept if each.step < first_bad]
        return [each for each in kept if first_bad - each.step > self._trust_steps] or kept[:1]

    def _is_repeat(self, step: int, is_sudden: bool) -> bool:
        if not self.rewinds:
            return False
        last = self.rewinds[-1]
        lost = itertools.accumulate((each.steps_lost for each in self.rewinds), initial=0)
        furthest = max(
            each.step - earlier for each, earlier in zip(self.rewinds, lost, strict=False)
        )
        if self._trained(step) <= furthest:
            return True
        # Bad batches may come now and then, so long as the job gets further.
        return not is_sudden and step - last.step <= max(REPEAT_STEPS, 3 * last.steps_lost)

    def _trained(self, step: int) -> int:
        return step - sum([each.steps_lost for each in self.rewinds])

    def _before_update(self, optimizer: Optimizer, *arguments: object) -> None:
        if is_capturing():
            return
        step = self._judge.steps
        self._rates.put_back()  # one optimizer's step may be nested in another's
        if not self._started:
            self._start(step)
        self._unhooked.see_hook(optimizer)
        self._job.before_update()
        if self._rates.are_set_by_hand():
            self._set_by_hand = step + 1
        self._rate_spike.see_rates(step + 1, self._rates.lower())

    @torch.no_grad()
    def _start(self, step: int) -> None:
        """Not when the guard is made: a checkpoint may be loaded after that."""
        peaks = self._intended, self._rates.intended(), self._rate_spike.held
        self._rate_spike.held = [*map(max, itertools.zip_longest(*peaks, fillvalue=0.0))]
        self._snapshots.start(self._job, self._device)
        self._started = True
        self._announced = False
        self._was_calm = True
        self._has_looked_for_a_copy = False
        self._unhooked.forget()
        self._look_outside(step)
        self._snapshots.drop_after(step - 1)
        self._take(step)
        if not self._is_failing_to_write:
            self._snapshots.load(
                self._snapshots.kept[-1]
            )  # what cannot be read back is refused now
