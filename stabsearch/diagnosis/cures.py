"""The cures that need no edit to the model. `check` and `rescue` both take theirs from here.

A cure is one value on one axis of a setting, so it is tested and launched like any other setting.
Those under `cures.` are applied by `instrument/cures.py`.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from stabsearch.core.settings import PRECISIONS, format_rate, round_down
from stabsearch.core.stretches import text_of
from stabsearch.diagnosis import cure_code
from stabsearch.diagnosis.symptoms import EARLY_STEPS, Symptoms

LOWER_RATES = (3, 10, 30)
# A spike is this many times the highest healthy gradient norm, and at least this many medians.
SPIKE_ROOM, LEAST_SPIKE = 1.5, 3.0
WARMUP_STEPS, LONG_WARMUP_STEPS = 50, 200
# Added weight decay forgets in this share of the steps to the break. It is no stronger than this.
DECAY_TIME_SHARE, STRONGEST_DECAY = 0.1, 0.3


@dataclass(frozen=True, kw_only=True)
class Cure:
    axis: str
    # The causes that point to it.
    causes: tuple[str, ...]
    # The values to try, from the mildest. There are none where it does not apply.
    values: Callable[[Symptoms], list[Any]]
    # What it does, and the lines that would do it in a loop of one's own.
    words: Callable[[Any], str]
    code: Callable[[Any], str]
    # Whether it slows the weights down, and so may only put a break off.
    slows: bool = False


def cure_on(axis: str) -> Cure | None:
    return next((cure for cure in CURES if cure.axis == axis), None)


def pointed_to_by(causes: Collection[str]) -> list[Cure]:
    return [cure for cure in CURES if set(cure.causes).intersection(causes)]


def _spike_factors(symptoms: Symptoms) -> list[float]:
    norms = symptoms.healthy_norms or [1.0]
    return [float(math.ceil(max(LEAST_SPIKE, SPIKE_ROOM * max(norms) / median(norms))))]


def _bad_steps(symptoms: Symptoms) -> list[str]:
    return [text_of(symptoms.odd_steps)] if symptoms.odd_steps else []


def _fresh_states(symptoms: Symptoms) -> list[int]:
    """The warmups to follow a reset. One of a single step is none."""
    return [1, WARMUP_STEPS] if symptoms.carries_state else []


def _precisions(symptoms: Symptoms) -> list[str]:
    """The other precisions, half ones first, since they keep most of the speed."""
    own = symptoms.settings.cell.precision
    listed = symptoms.listed("precision")
    if not listed and own in ("fp32", "tf32"):
        return []
    names = sorted(listed or ["bf16-mixed", "fp32"], key=PRECISIONS.index, reverse=True)
    return [name for name in names if name != own and symptoms.facts.can_test(name)]


def _modules(symptoms: Symptoms) -> list[str]:
    is_mixed = symptoms.settings.cell.precision.endswith("-mixed")
    return [symptoms.module] if is_mixed and symptoms.module else []


def _caps(symptoms: Symptoms) -> list[float]:
    """The rate that held, where it has risen since. Or lower ones, where `lr` has no effect."""
    if not symptoms.rates:
        return []
    held = symptoms.held_rate
    highest = max(symptoms.rates)
    if symptoms.rate_rose:
        return [round_down(held), round_down(held / LOWER_RATES[0])]
    if "lr" in symptoms.facts.ignored and highest > 0:
        return [round_down(highest / factor) for factor in LOWER_RATES]
    return []


def _lower_rates(symptoms: Symptoms) -> list[float]:
    if "lr" in symptoms.facts.ignored:
        return []
    return [round_down(symptoms.settings.lr / factor) for factor in LOWER_RATES]


def _warmups(symptoms: Symptoms) -> list[str]:
    """Warmups from the checkpoint, or from where a layer begins to train, if it soon broke."""
    start = symptoms.run.fresh_state_step or 1
    if not 0 <= symptoms.step - start < EARLY_STEPS:
        return []
    return [text_of([range(start, start + steps)]) for steps in (WARMUP_STEPS, LONG_WARMUP_STEPS)]


def _clipping_levels(symptoms: Symptoms) -> list[float]:
    """Norms, downwards: those listed, or else from the 90th percentile of healthy ones."""
    usual = float(np.percentile(symptoms.healthy_norms or [1.0], 90))
    levels = [round_down(usual / factor) for factor in (1, 3, 10)]
    levels = sorted(filter(None, symptoms.listed("max_grad_norm")), reverse=True) or levels
    return [each for each in levels if each < (symptoms.settings.cell.max_grad_norm or math.inf)]


def _update_limits(symptoms: Symptoms) -> list[float]:
    return [1.0] if {"beta2", "eps"} <= symptoms.options.keys() else []


def _below(option: str, *values: float) -> Callable[[Symptoms], list[float]]:
    return lambda symptoms: [each for each in values if each < symptoms.options.get(option, 0.0)]


def _larger_eps(symptoms: Symptoms) -> list[float]:
    return [eps for eps in (1e-6, 1e-4) if eps > symptoms.options.get("eps", math.inf)]


def _weight_decays(symptoms: Symptoms) -> list[float]:
    steps = max(DECAY_TIME_SHARE * symptoms.step, WARMUP_STEPS)
    decay = float(f"{min(1 / (symptoms.held_rate * steps), STRONGEST_DECAY):.1g}")
    return [decay, round_down(3 * decay)]


def _skipping_words(text: str) -> str:
    return f"skip step{'s' if '-' in text or ',' in text else ''} {text.replace(',', ', ')}"


def _reset_words(warmup: int) -> str:
    words = "reset the optimizer's state"
    return words if warmup == 1 else f"{words}, and warm up for {warmup} steps"


def _option(name: str, values: Callable[[Symptoms], list[float]], line: str, *causes: str) -> Cure:
    def held_first(symptoms: Symptoms) -> list[float]:
        held = [symptoms.options[name]] if name in symptoms.changed_options else []
        return [*held, *values(symptoms)]

    return Cure(
        axis=f"optimizer.{name}",
        causes=causes,
        values=held_first,
        words=lambda value: f"use {name} {value:g}",
        code=lambda value: (
            f"for group in optimizer.param_groups:  # before each update\n    {line.format(value)}"
        ),
    )


_RATE = ("learning_rate", "attention_growth", "output_growth")
# In the order in which they are tried: those that remove a cause come before those that resist it.
CURES = [
    Cure(
        axis="cures.skip_spikes",
        causes=("bad_batch", "unsafe_operation"),
        values=_spike_factors,
        words=lambda factor: f"skip any step whose gradient is NaN or {factor:g} times the usual",
        code=cure_code.skip_spikes,
    ),
    Cure(
        axis="cures.skip_steps",
        causes=("bad_batch",),
        values=_bad_steps,
        words=_skipping_words,
        code=cure_code.skip_steps,
    ),
    Cure(
        axis="cures.reset_optimizer",
        causes=("stale_state",),
        values=_fresh_states,
        words=_reset_words,
        code=cure_code.reset_optimizer,
    ),
    Cure(
        axis="precision",
        causes=("overflow", "loss_scale", "optimizer_underflow", "output_growth"),
        values=_precisions,
        words=lambda name: f"use {name}",
        code=cure_code.precision,
    ),
    Cure(
        axis="cures.max_lr",
        causes=_RATE,
        values=_caps,
        words=lambda cap: f"cap the learning rate at {format_rate(cap)}",
        code=cure_code.max_lr,
        slows=True,
    ),
    Cure(
        axis="cures.new_warmup",
        causes=("warmup", "stale_state"),
        values=_warmups,
        words=lambda steps: f"warm up again over steps {steps}",
        code=cure_code.new_warmup,
    ),
    Cure(
        axis="lr",
        causes=(*_RATE, "warmup"),
        values=_lower_rates,
        words=lambda lr: f"lower lr to {format_rate(lr)}",
        code=cure_code.lr,
        slows=True,
    ),
    Cure(
        axis="cures.weight_decay",
        causes=("overflow", "attention_growth", "output_growth"),
        values=_weight_decays,
        words=lambda decay: f"add a weight decay of {decay:g} on the weight matrices",
        code=cure_code.weight_decay,
    ),
    Cure(
        axis="cures.fp32_module",
        causes=("overflow", "loss_scale"),
        values=_modules,
        words=lambda name: f"run the module `{name}` in fp32",
        code=cure_code.fp32_module,
    ),
    Cure(
        axis="cures.clip_update",
        causes=("learning_rate", "stale_state"),
        values=_update_limits,
        words=lambda limit: "clip Adam's updates, as StableAdamW does",
        code=cure_code.clip_update,
    ),
    Cure(
        axis="max_grad_norm",
        causes=("learning_rate", "bad_batch"),
        values=_clipping_levels,
        words=lambda norm: f"clip gradients at norm {norm}",
        code=cure_code.max_grad_norm,
    ),
    _option(
        "beta2", _below("beta2", 0.95), 'group["betas"] = (group["betas"][0], {})', "learning_rate"
    ),
    _option("eps", _larger_eps, 'group["eps"] = {}', "optimizer_underflow", "learning_rate"),
    _option("beta1", _below("beta1", 0.8), 'group["betas"] = ({}, group["betas"][1])'),
    _option("momentum", _below("momentum", 0.9, 0.5), 'group["momentum"] = {}', "learning_rate"),
]
