"""Decide, step by step, whether a trial is to be stopped for its loss."""

from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector, Patience
from stabsearch.judging.relapse import Relapse


class TrialJudge:
    def __init__(self, spec: TrialSpec, result: TrialResult) -> None:
        self._result = result
        self.detector = Detector(patience=Patience.TRIAL)
        self._relapse = None if spec.loss_bar is None else Relapse(spec.loss_bar)

    def see_step(self, step: int, loss: float) -> Alarm | None:
        if self._result.surrogate_loss:  # its value says nothing
            return None
        alarm = self.detector.see_step(step, loss)
        return alarm or (self._relapse.see_step(step, loss) if self._relapse else None)

    def finish(self) -> Alarm | None:
        """Any lesser rise is left to the final verdict, which sets runs beside each other."""
        if self._result.skipped_steps and not self._result.losses:
            return Alarm(Outcome.NONFINITE, "every step had to be skipped")
        alarm = self.detector.ends_blown_up()
        return alarm or (self._relapse.finish() if self._relapse else None)
