"""The magnitudes that grow before a late break, and the level at which each does harm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stabsearch.core.trial import Trial
from stabsearch.judging.policy import JUDGING

FP16_MAX = 65504.0
FP32_MAX = 3.4e38
# From here on, neighbouring numbers of each half precision are 2 apart.
_COARSE_LOGITS = {"bf16": 2.0**8, "fp16": 2.0**11}
# One batch in the job is enough to overflow, and the worst lies this many deviations up.
_WORST_BATCH = 3.0
_NORM_SAMPLES = 16
# A symptom is unusual from this share of its harmful level.
_USUAL_SYMPTOM = 0.03


@dataclass(frozen=True, kw_only=True)
class Danger:
    # The key among a run's trends, and the cause that it is reported under.
    name: str
    cause: str
    # "{subject} grow until {harm}".
    subject: str
    harm: str
    level: float
    # Healthy training takes it up to here, often steeply, so growth below this proves nothing.
    usual: float
    tail: float = 0.0
    # A mere symptom is followed only for this many times the length that it was seen over.
    reach: float = math.inf

    @property
    def is_a_cause(self) -> bool:
        return self.reach == math.inf


def trends_of(trial: Trial) -> Iterator[tuple[Danger, list[list[float]]]]:
    """Yield each danger that the run has samples of, with pairs of a step and a magnitude."""
    trends = dict(trial.result.trends)
    dangers = _dangers(trial.cell.precision)
    if "loss_scale" in trends:
        trends["loss_scale"] = [[step, 1 / scale] for step, scale in trends["loss_scale"]]
    norms = [(step, norm) for step, norm in trial.result.points("grad_norm") if norm]
    if len(norms) >= 4 * _NORM_SAMPLES:
        parts = np.array_split(np.array(norms), _NORM_SAMPLES)
        trends["grad_norm"] = [[part[-1, 0], float(np.median(part[:, 1]))] for part in parts]
        usual = max(norm for _, norm in trends["grad_norm"][: _NORM_SAMPLES // 4])
        level = JUDGING.gradient_growth * usual
        dangers.append(_symptom("grad_norm", "learning_rate", "training diverges", level))
    for danger in dangers:
        if trends.get(danger.name):
            yield danger, trends[danger.name]


def _dangers(precision: str) -> list[Danger]:
    half = precision[:4]
    exponentials = [
        Danger(
            name=name,
            cause="overflow",
            subject="The arguments of exp",
            harm=f"exp overflows {dtype}, at {math.log(largest):.3g}",
            level=math.log(largest),
            usual=5.0,
            tail=_WORST_BATCH,
        )
        for name, dtype, largest in [
            ("exp_argument", "fp32 and bf16", FP32_MAX),
            ("fp16_exp_argument", "fp16", FP16_MAX),
        ]
    ]
    coarse = _COARSE_LOGITS.get(half, JUDGING.attention_danger)
    return [
        Danger(
            name="fp16_value",
            cause="overflow",
            subject="Activations",
            harm=f"they overflow fp16, at {FP16_MAX:,.0f}",
            level=FP16_MAX,
            usual=100.0,
            tail=_WORST_BATCH,
        ),
        *exponentials,
        Danger(
            name="attention_logit",
            cause="attention_growth",
            subject="Attention logits",
            harm=f"attention collapses, near {JUDGING.attention_danger:,.0f}",
            level=JUDGING.attention_danger,
            usual=100.0,
        ),
        Danger(
            name="output_logit",
            cause="output_growth",
            subject="The output's logits",
            harm=f"{precision} no longer trains them well, near {coarse:,.0f}",
            level=coarse,
            usual=40.0,
        ),
        _symptom(
            "loss_scale", "loss_scale", "no loss scale holds them", 1 / JUDGING.min_loss_scale
        ),
    ]


def _symptom(name: str, cause: str, harm: str, level: float) -> Danger:
    return Danger(
        name=name,
        cause=cause,
        subject="The gradients",
        harm=harm,
        level=level,
        usual=level * _USUAL_SYMPTOM,
        reach=JUDGING.trend_reach,
    )
