"""The guard's rules: what they remember of a job, and the alarms and warnings that follow."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from stabsearch.core.trial import Outcome
from stabsearch.guard import ranks, state
from stabsearch.guard.arguments import AbortOn
from stabsearch.guard.model_monitor import ModelMonitor
from stabsearch.guard.step_reader import Reading
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector, Expectation
from stabsearch.judging.overflows import Overflows

# Slow harm, which is warned of or rewound, is looked for once in this many steps.
REVIEW_EVERY = 10
_MAX_WARNINGS = 100

log = logging.getLogger("stabsearch")


class Rules:
    def __init__(self, on: AbortOn, expected: Expectation | None) -> None:
        self._on = on
        self._expected = expected
        self.model: ModelMonitor | None = None
        self.warnings: list[str] = []
        self.adopt(state.GuardState(steps=0, detector=Detector(expected=expected)))

    def adopt(self, found: state.GuardState) -> None:
        self.steps = found.steps
        self.detector = found.detector
        self.overflows = found.overflows
        self.review = found.review
        self.warnings[:] = found.warnings
        self._warned = set(self._concerns_of_loss())
        if self.model:  # what it saw was of other weights
            self.model.forget()

    def go_back(self, saved_rules: Mapping[str, Any], to_step: int) -> None:
        """Remember only what was known at a snapshot. The count of steps goes on."""
        may_rise = self.detector.may_rise
        self.detector = state.restored_rules(saved_rules, self._expected)
        self.detector.may_rise = may_rise
        self.detector.rise = None
        self.detector.last_step = self.steps
        self.overflows = Overflows()
        self.review.forget_after(to_step)
        if self.model:
            self.model.forget()

    def judge(self, own: Reading, device: torch.device | None) -> tuple[float | None, Alarm | None]:
        """Return the mean loss over the ranks and the verdict on it, by one all-reduce."""
        scale = 1.0 if own.loss_scale is None else own.loss_scale
        values = [own.loss or 0.0, own.fault is not None, own.overflowed, scale]
        if self.model:
            values += self.model.read()
        mean_loss, faults, overflows, mean_scale, *of_model = ranks.mean(values, device)
        loss = None if own.loss is None else mean_loss
        if faults:
            return loss, _first_fault(own, device)
        stuck = self.overflows.see_update(self.steps, overflowed=overflows > 0)
        overflow = self.overflows.see_loss_scale(mean_scale) or stuck
        if overflow and self._on.bad_gradients:
            return loss, overflow
        alarm = None
        if loss is not None and math.isfinite(loss) and self._on.divergence:
            alarm = self.detector.see_step(self.steps, loss)
        if self.model:
            alarm = self.model.judge(self.steps, of_model, self.detector, self.review) or alarm
        return loss, alarm

    def damage(self) -> Alarm | None:
        """Return an alarm for harm that is enough to rewind a job, and too little to stop it."""
        if self.model is None or self.steps % REVIEW_EVERY:
            return None
        return self.model.damage(self.steps, self.detector) or self.review.decline(self.detector)

    def is_calm(self) -> bool:
        """Return whether nothing is under way that may turn out to be a break."""
        if self.overflows.since is not None:
            return False
        if self.detector.may_rise:
            return self.detector.exploded is None
        if self.model and self.model.is_dying(self.steps):
            return False
        return self.detector.suspect_since is None

    def warn(self, concern: str) -> None:
        self.warnings.append(concern)
        del self.warnings[:-_MAX_WARNINGS]
        if ranks.is_first():
            log.warning("stabsearch: warning at step %d: %s.", self.steps, concern)

    def warn_of_concerns(self, *, ended: bool = False) -> None:
        """Warn once of each concern, and again only if it went away in between."""
        concerns = self._concerns_of_loss(ended=ended)
        if self.model:
            concerns |= self.model.concerns(self.steps)
        for kind in sorted(concerns.keys() - self._warned):
            self.warn(concerns[kind])
        self._warned = set(concerns)

    def _concerns_of_loss(self, *, ended: bool = False) -> dict[str, str]:
        concerns = self.detector.concerns(ended=ended)
        rise = self.review.warning(self.steps, self.detector, concerns.pop("rise", None))
        if rise:
            concerns["rise"] = rise
        return concerns


def _first_fault(own: Reading, device: torch.device | None) -> Alarm:
    """Blame a rank whose loss is not finite, if any: its gradients spoil the others' too."""
    of_loss = None if math.isfinite(own.loss or 0) else own.fault
    reason = ranks.first_reason(of_loss, device) or ranks.first_reason(own.fault, device)
    return Alarm(Outcome.NONFINITE, reason or "")
