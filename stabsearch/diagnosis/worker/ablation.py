"""Whether a trained model uses its input at all."""

from stabsearch.core.experiment import ABLATION_BATCHES
from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import InputUse
from stabsearch.instrument.head import layers_to_ablate
from stabsearch.judging.signs import input_use
from stabsearch.runners.factory.data import steps_of
from stabsearch.runners.factory.fixed_batches import draw, finite_pairs, losses_of
from stabsearch.runners.factory.stepper import Stepper


def use_of_input(stepper: Stepper, result: TrialResult) -> InputUse | None:
    assembly = stepper.assembly
    size, seed = assembly.spec.settings.cell.batch_size, assembly.spec.seed
    try:
        batches = draw(steps_of(assembly.workload, size, seed + 1), ABLATION_BATCHES)
    except Exception:
        return None
    intact = losses_of(stepper, batches)
    gains = (
        [worse - loss for loss, worse in finite_pairs(intact, losses_of(stepper, batches, layer))]
        for layer in layers_to_ablate(assembly.workload.model, stepper.head.module)
    )
    return input_use(gains, result)
