"""Seeds that follow from what a run is for, so that a resumed sweep finds its runs stored.

The text that is hashed is part of the stored format. Were it to change, every finished sweep would
train again on resuming. A setting that is added later may join it only where it is not the default.
"""

import hashlib

from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind

_SPAN = 2**30

KeyPart = Settings | str | int


def seed_for(sweep_seed: int, kind: Kind, *key: KeyPart) -> int:
    """Confirming seeds come from a range of their own, so no other run has used them."""
    text = ", ".join(map(_text_of, (sweep_seed, kind.value, *key)))
    seed = int.from_bytes(hashlib.sha256(f"({text})".encode()).digest()[:8]) % _SPAN
    return seed + _SPAN if kind in (Kind.CONFIRM, Kind.FIX) else seed


def _text_of(part: KeyPart) -> str:
    if not isinstance(part, Settings):
        return repr(part)
    cell = part.cell
    optimizer = f", optimizer={cell.optimizer!r}" if cell.optimizer else ""
    optimizer += f", cures={cell.cures!r}" if cell.cures else ""
    return (
        f"Settings(lr={part.lr!r}, cell=Cell(warmup_steps={cell.warmup_steps!r}, "
        f"precision={cell.precision!r}, batch_size={cell.batch_size!r}, params={cell.params!r}, "
        f"max_grad_norm={cell.max_grad_norm!r}, warmup_start={cell.warmup_start!r}{optimizer}))"
    )


# It stands for the seed that a script sets itself. The runs of a race have it.
OWN_SEED = seed_for(0, Kind.LONGER, "race")
