"""What a diagnosis changes in a replay, and what it asks to have looked at."""

from dataclasses import dataclass

# An ablation's batches, and the layers that it tries besides the first and the last.
ABLATION_BATCHES, ABLATED_LAYERS = 16, 8
# Of those batches, this many are also run with noise in place of a layer's output.
SCRAMBLED_BATCHES = 4


@dataclass(frozen=True, kw_only=True)
class ScanRequest:
    """A look at the data and the rare paths that short trials miss."""

    seconds: float | None
    # Batches to draw, and to run the model on; None for all.
    max_batches: int
    max_forward: int | None
    batch_sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    # Follow every operation of this step, and shrink its batch if it fails.
    trace_step: int | None = None
    # And of this many steps on either side, for a failure that drifts.
    trace_around: int = 0
    # Record the largest activations and attention logits as the run goes.
    peaks: bool = False
    order_seed: int | None = None
    without_samples: tuple[int, ...] = ()
    first_batch: tuple[int, ...] = ()
    drop_last: bool = False
    device: str | None = None
    # At the end, change each layer's output in turn, to see what the loss depends on.
    ablate_layers: bool = False
    # In place of a replay.
    scan: ScanRequest | None = None
    # The first look at a script that is attached to.
    survey: bool = False
    # An audit, of a job of which only this many steps will be run.
    audit_for: int | None = None
