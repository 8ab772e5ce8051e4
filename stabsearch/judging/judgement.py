"""What is made of one run, once it has been set beside the others."""

from dataclasses import dataclass

from stabsearch.core.trial import Ending, Outcome, Trial
from stabsearch.judging.reference import Reference
from stabsearch.judging.run import Run


@dataclass(frozen=True, kw_only=True)
class Judgement(Ending):
    outcome: Outcome
    crashed: bool = False
    detail: str = ""
    # The step by which a failed run had failed.
    failed_step: int | None = None
    # Of a finished run: its reading, and the runs that are most like it.
    run: Run | None = None
    reference: Reference | None = None
    # Whether others can be judged by it: its loss fell, and it is known to use its input.
    learns: bool = False
    # It has learnt nothing so far, but a faster run shows that its job goes far enough.
    is_yet_to_learn: bool = False
    # Whether some comparable run's loss fell, so that not learning means something.
    progress_judged: bool = False
    # A run at a lower rate that did clearly better, which makes this one degraded.
    outdone_by: Trial | None = None
    # Whether runs of its length end alike at any rate, so that all may be at a constant guess.
    on_plateau: bool = False

    @property
    def final_loss(self) -> float | None:
        return self.run.reading.final if self.run else None

    @property
    def ranked_loss(self) -> float | None:
        """The held-out loss where there is one."""
        held_out = self.run.reading.held_out if self.run else None
        return self.final_loss if held_out is None else held_out

    @property
    def final_error(self) -> float:
        return self.run.reading.error if self.run else 0.0

    @property
    def adversarial(self) -> bool:
        """Whether its losses compete, as a GAN's do, so that lower is not better."""
        return self.run is not None and self.run.reading.adversarial

    def outdoes(self, other: "Judgement") -> bool:
        if not (self.run and other.run and other.reference):
            return False
        return other.reference.outdoes(self.run, other.run)
