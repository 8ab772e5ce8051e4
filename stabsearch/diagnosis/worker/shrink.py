"""Shrink a failing batch to its bad samples."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import ranks
from stabsearch.instrument.failures import Failure, SharedError, failure_of
from stabsearch.instrument.hooks import uncompiled
from stabsearch.instrument.randomness import borrowed_randomness
from stabsearch.instrument.tensors import is_finite, is_packed, map_tensors
from stabsearch.runners.factory.data import MicroBatch, collated, steps_of
from stabsearch.runners.factory.held_out import evaluation_mode
from stabsearch.runners.factory.stepper import Stepper

T = TypeVar("T")

MAX_FILLER_TRIES = 24
MAX_BAD_ROWS = 32


# What the leading rank tells the others.
@dataclass(frozen=True)
class _Pass:
    micro_batch: MicroBatch
    evaluating: bool


@dataclass(frozen=True)
class _Draw:
    source: int
    seed: int


@dataclass(frozen=True)
class _End:
    outcome: Any
    failure: Failure | None


class BatchTester:
    """Runs batches forward and backward on the weights as they stand, and leaves them so.

    A pass through a sharded model needs every rank. So one rank leads: it reads the data and makes
    the decisions, and the others run whatever batch it sends them.
    """

    def __init__(self, stepper: Stepper, on_step: Callable[[], None]) -> None:
        self._stepper = stepper
        self._on_step = on_step
        self._model = stepper.assembly.workload.model
        self._buffers = {
            name: buffer.to("cpu", copy=True)
            for name, buffer in self._model.named_buffers()
            if not is_packed(buffer)
        }
        self._names = itertools.count()
        # Where only some ranks' loss failed in the last pass, the first of them.
        self.failing_rank: int | None = None

    def led_by(self, leader: int, work: Callable[[], T]) -> T:
        """Run `work` on the leader. Every rank calls this, and gets what it gave or raised."""
        if ranks.world_size() == 1:
            return work()
        if ranks.rank() == leader:
            try:
                end = _End(work(), None)
            except (Exception, SystemExit) as error:
                end = _End(None, failure_of(error))
            ranks.gather(end)
        else:
            end = self._follow(leader)
        if end.failure:
            raise SharedError(end.failure)
        outcome: T = end.outcome
        return outcome

    def steps(self, seed: int) -> Iterator[list[MicroBatch]]:
        """Draw the leader's steps. The others draw too, since a loader may run a collective."""
        own = self._own_steps(seed)
        name = next(self._names)
        while True:
            if self._stepper.assembly.workload.data is None:
                ranks.gather(_Draw(name, seed))
            yield next(own)

    def _own_steps(self, seed: int) -> Iterator[list[MicroBatch]]:
        assembly = self._stepper.assembly
        return steps_of(assembly.workload, assembly.spec.settings.cell.batch_size, seed)

    def _follow(self, leader: int) -> _End:
        sources: dict[_Draw, Iterator[list[MicroBatch]]] = {}
        while True:
            order: Any = ranks.gather(None)[leader]
            if isinstance(order, _End):
                return order
            self._on_step()
            with suppress(Exception):  # the leader hears of an error in a pass, and decides
                if isinstance(order, _Pass):
                    self._run(order)
                elif isinstance(order, _Draw):
                    next(sources.setdefault(order, self._own_steps(order.seed)))

    def keep_alive(self) -> None:
        """Show that a leader that is busy with the data has not hung."""
        self._on_step()
        ranks.gather(None)

    def culprit(self, micro_batch: MicroBatch, *, evaluating: bool = False) -> torch.Tensor | None:
        """The loss, gradient or buffer that this batch makes non-finite. It may raise."""
        if ranks.world_size() > 1:
            # A copy, since a slice would be pickled with all of the tensor that it was cut from.
            batch = map_tensors(lambda tensor: tensor.to("cpu", copy=True), micro_batch.batch)
            ranks.gather(_Pass(MicroBatch(batch, micro_batch.size), evaluating))
        self._on_step()
        return self._run(_Pass(micro_batch, evaluating))

    def _run(self, order: _Pass) -> torch.Tensor | None:
        with ranks.together(), ExitStack() as stack:
            self.restore_buffers()
            weights = self._stepper.assembly.parameters.values()
            for weight in weights:
                weight.grad = None
            if order.evaluating:
                stack.enter_context(evaluation_mode(self._model))
            with borrowed_randomness(0), uncompiled():
                loss = self._stepper.loss_of(order.micro_batch)
                failed, self.failing_rank = ranks.first(None if is_finite(loss) else True)
                if all(ranks.gather(loss.requires_grad)) and not (failed or order.evaluating):
                    loss.backward()
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            buffers = self._stepper.checks.watcher.buffers().values()
            others = [] if order.evaluating else [*gradients, *buffers]
            own = next((t for t in [loss, *others] if not is_finite(t)), None)
            elsewhere = any(ranks.gather(own is not None)) and own is None
        return torch.tensor(math.nan) if elsewhere else own

    def restore_buffers(self) -> None:
        for name, buffer in self._model.named_buffers():
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                buffer.data.copy_(self._buffers[name])

    def fails(self, micro_batch: MicroBatch) -> bool | None:
        """Whether it fails, or None if it cannot be run, as when a layer refuses its size."""
        try:
            return self.culprit(micro_batch) is not None
        except Exception:
            return None

    def fails_for_its_size(self, micro_batch: MicroBatch, sound: MicroBatch) -> bool:
        size = micro_batch.size
        return size < sound.size and bool(self._part_fails(sound, range(size)))

    def subset(self, micro_batch: MicroBatch, rows: Sequence[int]) -> MicroBatch:
        """Some of its samples. It raises StabsearchError for a batch that cannot be cut."""
        if micro_batch.items is not None:
            items = [micro_batch.items[row] for row in rows]
            return collated(self._stepper.assembly.workload, items, rows)
        if layout := micro_batch.layout:
            part = layout.take(micro_batch.batch, micro_batch.size, rows)
        else:  # the fields of a TensorDataset
            part = [field[list(rows)] for field in micro_batch.batch]
        return MicroBatch(part, len(rows), layout=layout)

    def _part_fails(self, micro_batch: MicroBatch, rows: Sequence[int]) -> bool | None:
        try:
            return self.fails(self.subset(micro_batch, rows))
        except StabsearchError:
            return None

    def bad_rows(self, micro_batch: MicroBatch) -> list[int] | None:
        """The rows that fail even in sound company; None where no part of the batch is sound."""
        rows = list(range(micro_batch.size))
        # Lone samples fail for reasons of their own, such as having no deviation.
        pairs = [rows[start : start + 2] for start in range(0, len(rows) - 1, 2)]
        candidates = [*pairs[:MAX_FILLER_TRIES], *([row] for row in rows[:MAX_FILLER_TRIES])]
        sound = (part for part in candidates if self._part_fails(micro_batch, part) is False)
        filler = next(sound, None)
        if filler is None:
            return None
        bad: list[int] = []
        suspects = [[row for row in rows if row not in filler]]
        while suspects and len(bad) < MAX_BAD_ROWS:
            group = suspects.pop()
            if group and self._part_fails(micro_batch, [*filler, *group]):
                if len(group) == 1:
                    bad += group
                else:
                    suspects += [group[len(group) // 2 :], group[: len(group) // 2]]
        return bad
