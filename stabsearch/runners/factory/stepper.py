"""One optimizer step, in any precision, from a loss function or a custom step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import ranks
from stabsearch.instrument.head import Head
from stabsearch.instrument.readings import Readings, scalars_in
from stabsearch.instrument.tensors import is_finite, local_shard
from stabsearch.instrument.watcher import weights_of
from stabsearch.judging.curves import PART_PREFIX
from stabsearch.runners.factory.assembly import Assembly
from stabsearch.runners.factory.data import MicroBatch
from stabsearch.runners.factory.nonfinite import FiniteChecks, NonFinite
from stabsearch.runners.factory.parallel import norm_part
from stabsearch.runners.factory.precision import LossScale
from stabsearch.runners.factory.prefetch import release_batches

# Names among a step's readings that no user's curve can have.
_CHECKSUM = " checksum"
_NORM = " norm"


class StepContext:
    """What a custom `step(ctx, batch)` is given."""

    def __init__(self, stepper: "Stepper") -> None:
        self._stepper = stepper

    def autocast(self) -> AbstractContextManager[Any]:
        """Run a forward pass in the trial's precision."""
        return self._stepper.assembly.precision.autocast()

    def backward(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        """Compute the loss's gradients for this optimizer, clearing stale ones first."""
        self._stepper.backward_for(optimizer, loss)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscale, check and clip the gradients, then step the optimizer."""
        self._stepper.update([optimizer])


class Stepper:
    """Takes steps. Numbers wait on the device until the update, so a step reads it once."""

    def __init__(self, assembly: Assembly, on_pass: Callable[[], None] = lambda: None) -> None:
        """`on_pass` hears of each pass outside the loop, whose silence would look like a hang."""
        self.assembly = assembly
        self._on_pass = on_pass
        self.head = Head(assembly.workload.model)
        self.checks = FiniteChecks(assembly)
        self.scale = LossScale(enabled=assembly.precision.name == "fp16-mixed")
        self.overflowed = False
        # The steps so far, those of them that a rewind has undone, and whether a cure left the
        # latest out.
        self.steps = 0
        self.steps_undone = 0
        self.is_skipped = False
        self.before_update: Callable[[Sequence[torch.optim.Optimizer], int], None] | None = None
        self.readings = Readings()
        # A custom step is being run only for its loss.
        self._is_loss_only = False
        self._micro_batches: Sequence[MicroBatch] = []
        self._values: dict[str, float] = {}
        # Of the weights after the last step. It waits for this step's read.
        self._checksum: torch.Tensor | None = None
        # Optimizers of a custom step that have had a backward pass and wait for their update.
        self._pending: list[torch.optim.Optimizer] = []
        # Whether this step has changed any weights yet.
        self._updated = False
        self._spread_wanted = False
        # What passes outside the loop have cost, in steps.
        self.extra_steps = 0.0
        self._step_size = 0

    def step(self, micro_batches: Sequence[MicroBatch], *, spread: bool) -> dict[str, float]:
        """Train on one batch. Gives its loss, its gradient norm and whatever else is watched."""
        self._micro_batches = micro_batches
        self._values = {}
        self.overflowed = False
        self._updated = False
        self._spread_wanted = spread
        self.steps += 1
        self.is_skipped = False
        self._step_size = self._step_size or sum(each.size for each in micro_batches)
        self.assembly.overrides.apply(self.assembly.optimizers)
        if self.assembly.workload.step is None:
            self._accumulate(micro_batches)
            self.update(self.assembly.optimizers)
        else:
            with self._recording(micro_batches[0]):
                self._custom_step(micro_batches[0])
            self._read(ends_step=True)
            self._check_losses()
            parts = (value for name, value in self._values.items() if name.startswith(PART_PREFIX))
            self._values.setdefault("loss", sum(parts))
        self.scale.end_step(overflowed=self.overflowed)
        self.head.output = None
        self.readings = Readings()
        if self.assembly.cures:
            self.assembly.cures.end_step(was_skipped=self.is_skipped)
        self.assembly.replicas.broadcast_buffers()
        self._checksum = self.checks.end_step()
        return self._values

    def loss_of(self, micro_batch: MicroBatch) -> torch.Tensor:
        """This rank's loss of a batch, without training on it."""
        self.count_pass(micro_batch)
        with self.outside_training():
            if self.assembly.workload.step is None:
                return self._forward(micro_batch)["loss"]
            self._is_loss_only = True
            self.readings = Readings()
            try:
                self._custom_step(micro_batch)
            finally:
                named = self.readings.tensors
                self._is_loss_only = False
                self.readings = Readings()
        parts = [each for name in named if name.startswith(PART_PREFIX) for each in named[name]]
        first, *others = (each.detach().float() for each in named.get("loss", parts))
        return sum(others, first)

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.assembly.replicas.reshard(interrupted=True)
            raise
        self.assembly.replicas.reshard()

    def count_pass(self, micro_batch: MicroBatch) -> None:
        """Add a pass outside the loop to the cost. One with no backward counts a third."""
        self._on_pass()
        usual = self.assembly.spec.settings.cell.batch_size / ranks.world_size()
        share = micro_batch.size / (self._step_size or usual)
        self.extra_steps += share if torch.is_grad_enabled() else share / 3

    def backward_for(self, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        """Compute one optimizer's gradients in a custom step, and spare those of the others."""
        loss = scalars_in(loss)["loss"]
        if optimizer not in self.assembly.optimizers:
            raise StabsearchError("List every optimizer of the step in `Workload(optimizer=...)`.")
        self.readings.add(f"{PART_PREFIX}{self.assembly.optimizers.index(optimizer)}", loss)
        if self._is_loss_only:
            return
        # Whatever an earlier loss left in this optimizer's gradients is not its own.
        for each in [optimizer] if self._pending else self.assembly.optimizers:
            if each not in self._pending:
                each.zero_grad()
        others = [each for each in self._pending if each is not optimizer]
        spared = [(weight, weight.grad) for each in others for weight in weights_of(each)]
        for weight, _ in spared:
            weight.grad = None
        scaled = loss.float() * self.scale.value
        scaled.backward(retain_graph=self.assembly.fallbacks.retain_graph)
        for weight, gradient in spared:
            weight.grad = gradient
        self._pending = [*others, optimizer]
        # Now, as in DDP: the step may read or clip its gradients.
        self.assembly.replicas.average(weights_of(optimizer))

    def update(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        if self._is_loss_only:
            return
        weights = [weight for each in optimizers for weight in weights_of(each)]
        self.assembly.replicas.average(weights)
        self.assembly.replicas.forget_averages()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if self.scale.enabled:
            _multiply(gradients, 1 / self.scale.value)
        self.readings.add(_NORM, norm_part(gradients))
        self.assembly.prefetcher.fetch()
        norm = self._read(ends_step=len(optimizers) == len(self.assembly.optimizers))
        self._pending = [each for each in self._pending if each not in optimizers]
        if self._skips(optimizers, norm):
            return
        self._check_losses()
        # With those of this step's other updates.
        self._values["grad_norm"] = math.hypot(self._values.get("grad_norm", 0.0), norm)
        # Checked before clipping, which would spread one NaN to every gradient.
        if not math.isfinite(norm) and (name := self.checks.first_bad_gradient(weights)):
            self._check_last_update()
            if not self.scale.enabled:
                raise NonFinite("backward", name)
            self.overflowed = True
            return
        if self.before_update:
            self.before_update(self.assembly.optimizers, self.steps)
        if (limit := self.assembly.max_grad_norm) is not None and norm > limit:
            _multiply(gradients, limit / (norm + 1e-6))
        self.assembly.overrides.apply(optimizers)  # a custom step may have changed the groups
        cures = self.assembly.cures
        step = self.steps - self.steps_undone
        for optimizer in optimizers:
            if cures:
                cures.update(optimizer.step, optimizer, self.assembly.optimizers, step)
            else:
                optimizer.step()
        self._updated = True

    def _skips(self, optimizers: Sequence[torch.optim.Optimizer], norm: float) -> bool:
        cures = self.assembly.cures
        if not cures.may_skip:
            return False
        if not self.is_skipped:
            number = self.assembly.optimizers.index(optimizers[0])
            loss = sum(self._losses().values())
            has_scaler = self.scale.enabled
            self.is_skipped = cures.skips(self.steps, number, loss, norm, has_scaler=has_scaler)
        if self.is_skipped:
            for optimizer in optimizers:
                optimizer.zero_grad()
        return self.is_skipped

    def _recording(self, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        if self.head.is_compiled and not self._spread_wanted:
            return nullcontext()
        return self.head.recording(micro_batch.size)

    def _accumulate(self, micro_batches: Sequence[MicroBatch]) -> None:
        for optimizer in self.assembly.optimizers:
            optimizer.zero_grad()
        self.assembly.replicas.check_passes(len(micro_batches))
        total = sum(micro_batch.size for micro_batch in micro_batches)
        for micro_batch in micro_batches:
            # Around both passes: a checkpoint's recomputation must run as its forward pass did.
            with self._recording(micro_batch):
                is_last = micro_batch is micro_batches[-1]
                self._forward_and_backward(micro_batch, micro_batch.size / total, is_last=is_last)

    def _forward_and_backward(
        self, micro_batch: MicroBatch, share: float, *, is_last: bool
    ) -> None:
        scalars = self._forward(micro_batch)
        loss = scalars["loss"]
        if not loss.requires_grad and is_finite(loss):
            raise StabsearchError(
                "The loss has no gradient. Return the tensor that the model computed, "
                "without .item(), .detach() or torch.no_grad()."
            )
        for name in scalars:
            self.readings.add(name, scalars[name].detach(), share)
        scalars.clear()  # a watched value may hold a graph of its own
        if (factor := share * self.scale.value) != 1:
            loss = loss.float() * factor
        if is_last:
            self.assembly.replicas.last_backward(loss)
        elif loss.requires_grad:
            loss.backward()

    def _forward(self, micro_batch: MicroBatch) -> dict[str, torch.Tensor]:
        workload = self.assembly.workload
        batch = self.assembly.place(micro_batch.batch)
        assert workload.loss is not None
        with self.assembly.precision.autocast():
            return scalars_in(workload.loss(workload.model, batch))

    def _custom_step(self, micro_batch: MicroBatch) -> None:
        assert self.assembly.workload.step is not None
        returned = self.assembly.workload.step(
            StepContext(self), self.assembly.place(micro_batch.batch)
        )
        if not any(name.startswith(PART_PREFIX) for name in self.readings.tensors):
            raise StabsearchError("`step` never called ctx.backward(loss, optimizer).")
        for name, value in scalars_in(returned, need_loss=False).items():
            self.readings.add(name, value)

    def _read(self, *, ends_step: bool) -> float:
        """Add the ranks' mean of each waiting scalar to the step's values. Gives the norm."""
        if ends_step and self._spread_wanted and (spread := self.head.spread()) is not None:
            self._spread_wanted = False
            self.readings.add("output_spread", spread)
        if self._checksum is not None:
            self.readings.add(_CHECKSUM, self._checksum)
            self._checksum = None
        parts = ranks.gather(self.readings.read())
        release_batches()
        if not math.isfinite(sum(part.pop(_CHECKSUM, 0.0) for part in parts)):
            self.checks.check_weights(steps_ago=1)
        norm = math.hypot(*(part.pop(_NORM, 0.0) for part in parts))
        for name in {name: None for part in parts for name in part}:
            found = [part[name] for part in parts if name in part]
            value = sum(found) / len(found)
            is_part = name.startswith(PART_PREFIX)
            self._values[name] = value + (self._values.get(name, 0.0) if is_part else 0.0)
        return norm

    def _losses(self) -> dict[str, float]:
        named = self._values.items()
        return {name: x for name, x in named if name == "loss" or name.startswith(PART_PREFIX)}

    def _check_losses(self) -> None:
        for name, value in self._losses().items():
            if not (math.isfinite(value) or self.is_skipped):
                self._check_last_update()
                losses = self.readings.tensors.get(name, [])
                raise self.checks.bad_loss(losses, self._micro_batches, self.head)

    def _check_last_update(self) -> None:
        """Check the last step's weights, from which a bad loss or gradient may only follow."""
        if not self._updated:
            self.checks.check_last_update()


def _multiply(gradients: Sequence[torch.Tensor], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(list(map(local_shard, gradients)), factor)
