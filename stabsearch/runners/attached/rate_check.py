"""Check that a job's weights move only as far as the rates in its optimizers' groups allow.

The job takes a few steps at a rate too small to matter. Weights that move all the same are given
one update at the full rate, to compare.
"""

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.instrument.movement import sample_of
from stabsearch.instrument.tensors import holds_values
from stabsearch.instrument.watcher import weights_of
from stabsearch.runners.attached.run import Run

TINY_SCALE = 1e-9
# The updates at that scale, and the most steps that a loss scale may take to let them through.
TINY_UPDATES = 5
MOST_STEPS = 30
# Weights have moved if they changed by this share of their size.
MOVED = 1e-6


class RateCheck:
    def __init__(self, run: Run) -> None:
        self._run = run
        run.tap.steerer.lr_scale = TINY_SCALE
        self.updates = 0
        self.has_passed = False
        self._samples: dict[Tensor, Tensor] = {}
        # How far each optimizer's weights moved at the tiny scale, if they did.
        self._tiny_moves: dict[int, float] = {}

    def see_step(self, optimizers: dict[int, Optimizer]) -> None:
        """Measure the step, and refuse the job if it fails. Optimizers are given by number."""
        run = self._run
        tap = run.tap
        if not tap.overflowed:
            self.updates += 1
        before = self._samples
        weights = [w for w in run.parameters.values() if w.requires_grad and holds_values(w)]
        self._samples = {weight: sample_of(weight).float() for weight in weights}
        if tap.steps < MOST_STEPS and (self.updates < TINY_UPDATES or tap.overflowed):
            return

        def move_of(own: list[Tensor]) -> float:
            pairs = [(before[weight], self._samples[weight]) for weight in own if weight in before]
            change = sum(float((new - old).abs().sum()) for old, new in pairs)
            return change / (sum(float(old.abs().sum()) for old, _ in pairs) or 1.0)

        moves = {number: move_of(weights_of(each)) for number, each in optimizers.items()}
        held = {weight for each in tap.optimizers for weight in weights_of(each)}
        if move_of([w for w in weights if w not in held and w.grad is not None]) > MOVED:
            run.cannot_attach("some of its weights are updated outside its torch optimizers")
        for number, move in self._tiny_moves.items():
            if move > moves[number] / 2:
                name = type(optimizers[number]).__name__
                run.cannot_attach(f"{name} does not take its rate from its param_groups")
        if not self._tiny_moves and any(move > MOVED for move in moves.values()):
            self._tiny_moves = {number: move for number, move in moves.items() if move > MOVED}
            tap.steerer.lr_scale = 1.0
        else:
            self.has_passed = True
