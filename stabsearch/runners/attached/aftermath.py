"""What follows a healthy run's last step, with its weights held still.

A compiled model is ablated only now, since that takes eager passes. The script then coasts to its
next evaluation, so that the held-out loss which it prints is that of the run's end.
"""

import math
from contextlib import suppress

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.instrument import ranks
from stabsearch.instrument.tap import Listener
from stabsearch.runners.attached.ablation import Ablation
from stabsearch.runners.attached.coasting import Coasting
from stabsearch.runners.attached.frameworks import running_framework
from stabsearch.runners.attached.order import EVALUATED_MARK, WAITING_MARK
from stabsearch.runners.attached.run import Run
from stabsearch.runners.attached.scope import StepScope


class Aftermath(Listener):
    def __init__(self, run: Run, ablation: Ablation, ablated_steps: int) -> None:
        self._run = run
        self._ablation = ablation
        self._last_step = run.tap.steps
        self._last_ablated_step = run.tap.steps + ablated_steps
        self._framework = running_framework()
        self._waits = bool(run.spec.validation and not self._framework)
        self._scope = StepScope()
        run.changes.callback(self._scope.close)
        self._coasting: Coasting | None = None

    def begin(self) -> None:
        run = self._run
        run.tap.listener = self
        run.tap.skips_updates = True
        run.report.awaits_evaluation = self._waits
        if self._waits:
            run.channel.mark(WAITING_MARK)
        self._go_on()

    def before_backward(self, loss: Tensor) -> None:
        (self._coasting or self._ablation).see_loss(loss)

    def before_update(self, optimizer: Optimizer) -> None:
        self._ablation.before_update()

    def after_step(self) -> None:
        if self._coasting:
            self._wait(self._coasting)
        else:
            self._scope.close()
            self._run.result.extra_steps += 1
            self._go_on()

    def _go_on(self) -> None:
        run = self._run
        framework = self._framework
        is_ending = framework and framework.steps_left == 1
        if (
            run.tap.steps < self._last_ablated_step
            and self._ablation.steps_wanted
            and not is_ending
        ):
            self._scope.open_at_next_pass(self._ablation.around, eager=True)
            return
        self._ablation.sum_up()
        if framework and run.spec.validation:
            own = None
            with suppress(Exception):  # the report then says that the training loss had to choose
                own = framework.held_out_loss(run.spec.validation[0])
            if losses := [each for each in ranks.gather(own) if each is not None]:
                loss = sum(losses) / len(losses)
                run.result.held_out_losses = [loss if math.isfinite(loss) else None]
        run.deliver()
        if not self._waits:
            run.channel.stop()
        run.channel.mark(EVALUATED_MARK)  # one may have come already
        self._coasting = Coasting(run.tap, skips_evaluation=False)

    def _wait(self, coasting: Coasting) -> None:
        run = self._run
        own = self._run.spec.own
        assert own
        if coasting.end_step()[0] > own.idle_passes:
            run.channel.mark(EVALUATED_MARK)
        if run.tap.steps > self._last_step + own.longest_wait:
            run.report.awaits_evaluation = False
            run.channel.deliver(run.report)
            run.channel.stop()
