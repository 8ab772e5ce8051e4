"""How a job's best rate follows from that of its first steps. All distances are in octaves.

At a constant rate, the best rate falls by a slope with each doubling of the length. A schedule
that decays lifts it again, since its final loss no longer holds the noise of the peak. Both depend
on what can be seen of the job. `experiments/gate/priors.py` fits them, and writes `priors.json`.
"""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import BaseModel

FILE = Path(__file__).with_name("priors.json")
# Weight decay has half of its effect in a job that lasts this many of its time constants.
HALF_EFFECT = 2.0


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What can be seen of a job. Of a script that is watched from outside, only the first can."""

    # A training loss has no optimum of noise to keep, so its best rate falls further.
    by_training_loss: bool
    sgd: bool = False
    normalised: bool = False
    # How often weight decay alone would shrink the weights by a factor of e in the job.
    time_constants: float = 0.0

    def terms(self) -> dict[str, float]:
        return {
            "any": 1.0,
            "by_training_loss": float(self.by_training_loss),
            "sgd": float(self.sgd),
            "normalised": float(self.normalised),
            "weight_decay": 1 - HALF_EFFECT / (HALF_EFFECT + self.time_constants),
        }


class Law(BaseModel):
    """A fit, for jobs whose traits are known or for those whose traits are not."""

    # The fall for a doubling of the length, as a sum over the job's terms; and its sd.
    falls: dict[str, float]
    fall_sd: float
    # The lift from a schedule that decays to nothing; and its sd.
    decay_lift: float
    decay_lift_sd: float
    # The fall for a doubling of a fine-tune's passes over its data that no run has made.
    overfitting_fall: float

    def fall(self, traits: Traits) -> float:
        terms = traits.terms()
        return sum(fall * terms[name] for name, fall in self.falls.items())


class Priors(BaseModel):
    seen: Law
    unseen: Law


@cache
def law_for(*, has_traits: bool) -> Law:
    priors = Priors.model_validate_json(FILE.read_text())
    return priors.seen if has_traits else priors.unseen


def length_at_peak(steps: float, warmup: float) -> float:
    """The length of a run at a constant rate that moves as far as this one, at its last rate."""
    return steps - min(steps, warmup) / 2


def unseen_passes(job_passes: float, run_passes: float) -> float:
    """The doublings of the passes over the data that the job makes and no run has made."""
    return math.log2(max(1.0, job_passes / max(1.0, run_passes)))
