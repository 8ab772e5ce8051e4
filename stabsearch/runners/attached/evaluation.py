"""Evaluate a healthy run after its last step, with its weights held still.

A compiled model is ablated only now, since that takes eager passes. A script is then fast-forwarded
to its next evaluation, so that the held-out loss which it prints is that of the run's end.
"""

import math
from contextlib import suppress

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.instrument import ranks
from stabsearch.instrument.tap import Listener
from stabsearch.runners.attached.ablation import Ablation
from stabsearch.runners.attached.fast_forward import FastForward
from stabsearch.runners.attached.frameworks import Framework, running_framework
from stabsearch.runners.attached.order import EVALUATED_MARK, WAITING_MARK
from stabsearch.runners.attached.run import Run
from stabsearch.runners.attached.scope import StepScope


class FinalEvaluation(Listener):
    def __init__(self, run: Run, ablation: Ablation, ablated_steps: int) -> None:
        self._run = run
        self._ablation = ablation
        self._last_step = run.tap.steps
        self._last_ablated_step = run.tap.steps + ablated_steps
        self._framework = running_framework()
        self._waits = bool(run.spec.validation and not self._framework)
        self._scope = StepScope()
        run.changes.callback(self._scope.close)
        self._fast_forward: FastForward | None = None

    def begin(self) -> None:
        run = self._run
        run.tap.listener = self
        run.tap.skips_updates = True
        run.report.awaits_evaluation = self._waits
        if self._waits:
            run.channel.mark(WAITING_MARK)
        self._go_on()

    def before_backward(self, loss: Tensor) -> None:
        (self._fast_forward or self._ablation).see_loss(loss)

    def before_update(self, optimizer: Optimizer) -> None:
        self._ablation.before_update()

    def after_step(self) -> None:
        if self._fast_forward:
            self._wait(self._fast_forward)
        else:
            self._scope.close()
            self._run.result.extra_steps += 1
            self._go_on()

    def _go_on(self) -> None:
        run = self._run
        framework = self._framework
        is_ending = framework and framework.steps_left == 1
        may_ablate = run.tap.steps < self._last_ablated_step and not is_ending
        if may_ablate and self._ablation.steps_wanted:
            self._scope.open_at_next_pass(self._ablation.around, eager=True)
            return
        self._ablation.sum_up()
        if framework and run.spec.validation:
            self._ask_for_held_out_loss(framework, run.spec.validation[0])
        run.deliver()
        if not self._waits:
            run.channel.stop()
        run.channel.mark(EVALUATED_MARK)  # one may have come already
        self._fast_forward = FastForward(run.tap, skips_evaluation=False)

    def _ask_for_held_out_loss(self, framework: Framework, batches: int) -> None:
        own = None
        with suppress(Exception):  # the report then says that the training loss had to choose
            own = framework.held_out_loss(batches)
        if losses := [each for each in ranks.gather(own) if each is not None]:
            loss = sum(losses) / len(losses)
            self._run.result.held_out_losses = [loss if math.isfinite(loss) else None]

    def _wait(self, fast_forward: FastForward) -> None:
        run = self._run
        own = run.spec.own
        assert own
        if fast_forward.end_step()[0] > own.idle_passes:
            run.channel.mark(EVALUATED_MARK)
        if run.tap.steps > self._last_step + own.longest_wait:
            run.report.awaits_evaluation = False
            run.channel.deliver(run.report)
            run.channel.stop()
