"""What a trained model's loss depends on: its input, and its layers' outputs at all."""

from torch import nn

from stabsearch.core.experiment import ABLATION_BATCHES, SCRAMBLED_BATCHES
from stabsearch.core.trial import TrialResult
from stabsearch.instrument.features import Features
from stabsearch.instrument.head import layers_to_ablate, scrambled
from stabsearch.judging.signs import input_use, is_self_made, loss_responds
from stabsearch.runners.factory.data import steps_of
from stabsearch.runners.factory.fixed_batches import draw, finite_pairs, loss_of, losses_of
from stabsearch.runners.factory.stepper import Stepper


def ablate_layers(stepper: Stepper, features: Features, result: TrialResult) -> None:
    """Note in the replay what the loss depends on. `features` has seen the first step."""
    assembly = stepper.assembly
    report = result.replay
    assert report
    model = assembly.workload.model
    size = assembly.spec.settings.cell.batch_size
    seed = assembly.spec.seed
    report.last_rate = max(assembly.schedule.rates)
    try:
        batches = draw(steps_of(assembly.workload, size, seed + 1), ABLATION_BATCHES)
    except Exception:
        return
    for batch in batches[:1]:
        with features.watching(model, batch.size):
            loss_of(stepper, batch, seed, gradients=True)
    report.spreads = features.report()
    if not result.outcome.survived:
        return
    intact = losses_of(stepper, batches)
    layers = layers_to_ablate(model, stepper.head.module)
    ablated = []

    def gains_at(layer: nn.Module) -> list[float]:
        ablated.append(losses_of(stepper, batches, layer))
        return [worse - loss for loss, worse in finite_pairs(intact, ablated[-1])]

    # It stops at the first layer that clearly uses the input.
    report.input_use = input_use(map(gains_at, layers), result)
    report.loss_is_self_made = is_self_made(intact, ablated)
    few = batches[:SCRAMBLED_BATCHES]
    report.loss_responds = loss_responds(
        pair
        for layer in layers
        for pair in zip(intact, losses_of(stepper, few, layer, scrambled), strict=False)
    )
