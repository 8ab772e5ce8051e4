"""From a run's settings to what the instrument must change in the script."""

from stabsearch.core.attachment import Steering
from stabsearch.core.seeds import OWN_SEED
from stabsearch.core.trial import TrialSpec


def steering_for(spec: TrialSpec, placeholders: set[str]) -> Steering:
    """What to change from inside. What the command passes as an argument is left to it."""
    cell = spec.settings.cell
    own = spec.own
    seed_offset = 0 if "seed" in placeholders else (spec.seed - OWN_SEED) % 2**31
    if own is None:
        return Steering(options=dict(cell.optimizer), seed_offset=seed_offset)
    sets_warmup = "warmup_steps" not in placeholders
    sets_precision = "precision" not in placeholders and cell.precision != own.precision
    return Steering(
        lr_scale=spec.settings.lr / own.lr,
        warmup_steps=spec.warmup_steps if sets_warmup else own.warmup_steps,
        own_warmup_steps=own.warmup_steps,
        peaks=own.peaks,
        max_grad_norm=cell.max_grad_norm,
        options=dict(cell.optimizer),
        cures=dict(cell.cures),
        precision=cell.precision if sets_precision else None,
        seed_offset=seed_offset,
    )
