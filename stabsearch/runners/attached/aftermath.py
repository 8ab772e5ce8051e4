"""What follows a healthy run's last step, with its weights held still.

A few more batches show how much the model owes to its input. The script then coasts to its next
evaluation, so that the held-out loss which it prints is that of the run's end.
"""

import math
from contextlib import suppress
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from stabsearch.core.experiment import ABLATION_BATCHES
from stabsearch.instrument.head import Head, ablated_count, layers_to_ablate
from stabsearch.instrument.passes import batch_size_of
from stabsearch.instrument.tap import Listener
from stabsearch.instrument.tape import Tape
from stabsearch.judging.signs import input_use
from stabsearch.runners.attached.coasting import Coasting, hold_still
from stabsearch.runners.attached.frameworks import running_framework
from stabsearch.runners.attached.order import EVALUATED_MARK, WAITING_MARK
from stabsearch.runners.attached.run import Run
from stabsearch.runners.attached.scope import StepScope


class Aftermath(Listener):
    def __init__(self, run: Run, head: Head) -> None:
        self._run = run
        self._head = head
        spec = run.spec
        self._tries_layers = bool(spec.experiment and spec.experiment.ablate_layers)
        self._framework = running_framework()
        self._waits = bool(spec.validation and not self._framework)
        self._scope = StepScope()
        self._tape: Tape | None = None
        self._layers: list[nn.Module] = []
        self._batches_wanted = 1
        # For each batch, the rise in the loss as each layer is ablated.
        self._gains: list[list[float]] = []
        self._has_searched = head.module is not None
        self._coasting: Coasting | None = None
        self._last_step = run.tap.steps

    def begin(self) -> None:
        run = self._run
        run.tap.listener = self
        run.tap.skips_updates = True
        run.report.awaits_evaluation = self._waits
        if self._waits:
            run.channel.mark(WAITING_MARK)
        if self._framework and (self._framework.steps_left or math.inf) <= 1:
            self._end_measuring()
        else:
            self._measure_next_step()

    def _measure_next_step(self) -> None:
        if self._has_searched:
            hold_still(self._run.tap)
            self._scope.open_at_next_pass(self._taping, eager=True)
        else:  # the head is the last layer that a gradient comes back to
            self._scope.open_at_next_pass(
                lambda inputs: self._head.recording(batch_size_of(inputs)), eager=True
            )

    def _taping(self, inputs: Any) -> Any:
        size, head = batch_size_of(inputs), self._head.module
        self._batches_wanted = ABLATION_BATCHES if self._tries_layers else ablated_count(size)
        self._layers = layers_to_ablate(self._run.model, head) if self._tries_layers else [head]  # type: ignore[list-item]
        self._tape = Tape(self._layers, size)
        return self._tape.recording()

    def before_backward(self, loss: Tensor) -> None:
        if self._coasting:
            self._coasting.see_loss(loss)
        elif self._tape:
            self._tape.end_at(loss)

    def after_step(self) -> None:
        if self._coasting:
            self._wait(self._coasting)
            return
        self._scope.close()
        run, tape, self._tape = self._run, self._tape, None
        run.result.extra_steps += 1 / 3 if self._has_searched else 1
        if tape:
            passes = sum(map(len, run.tap.losses.values())) / run.tap.loss_scale
            intact = tape.loss()
            self._gains.append([passes * (tape.loss(each) - intact) for each in self._layers])
            run.result.extra_steps += len(self._layers) / 3 if self._tries_layers else 0
        is_possible = self._head.module is not None and (tape or not self._has_searched)
        is_ending = self._framework and (self._framework.steps_left or math.inf) <= 1
        self._has_searched = True
        if is_possible and len(self._gains) < self._batches_wanted and not is_ending:
            self._measure_next_step()
        else:
            self._end_measuring()

    def sum_up(self) -> None:
        self._scope.close()
        result = self._run.result
        by_layer = [[*filter(math.isfinite, gains)] for gains in zip(*self._gains, strict=True)]
        if by_layer and by_layer[0]:
            result.input_gain = fmean(by_layer[0])
        if self._tries_layers and result.replay:
            result.replay.input_use = input_use(by_layer, result)

    def _end_measuring(self) -> None:
        run = self._run
        self.sum_up()
        if self._framework and run.spec.validation:
            with suppress(Exception):  # the report then says that the training loss had to choose
                loss = self._framework.held_out_loss(run.spec.validation[0])
                if loss is not None:
                    run.result.held_out_losses = [loss if math.isfinite(loss) else None]
        run.deliver()
        if not self._waits:
            run.channel.stop()
        run.channel.mark(EVALUATED_MARK)  # one may have come already
        self._coasting = Coasting(run.tap, skips_evaluation=False)

    def _wait(self, coasting: Coasting) -> None:
        run, own = self._run, self._run.spec.own
        assert own
        if coasting.end_step()[0] > own.idle_passes:
            run.channel.mark(EVALUATED_MARK)
        if run.tap.steps > self._last_step + own.longest_wait:
            run.report.awaits_evaluation = False
            run.channel.deliver(run.report)
            run.channel.stop()
