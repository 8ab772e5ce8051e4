"""Keep the ranks' copies of a model alike. What the factory wrapped or sharded is left as it is."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import ranks
from stabsearch.instrument.graph import graph_of
from stabsearch.instrument.tensors import is_packed, is_sharded, joint_norm
from stabsearch.runners.factory.workload import Workload

_BROADCAST_BYTES = 250 * 2**20


class _Weights(nn.ParameterList):
    """What DDP wraps. Its forward pass is given the finished loss, so `loss(model, batch)` gets
    the plain model, and may call any of its methods."""

    __call__ = nn.Module.__call__

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Replicas:
    def __init__(self, workload: Workload, parameters: Iterable[Tensor]) -> None:
        model = workload.model
        self._ddp = None
        self._sharded: list[Any] = [each for each in model.modules() if hasattr(each, "reshard")]
        # This trial's to keep alike; and of those, the ones whose gradients DDP averages.
        self._weights = set[Tensor]()
        self._in_ddp = set[Tensor]()
        self._with_buffers: list[nn.Module] = []
        self._graph_seen = False
        self._every_pass_communicates = False
        # The gradients that have been averaged since the last update, each with its version.
        self._averaged: dict[Tensor, tuple[int, int]] = {}
        if ranks.world_size() == 1:
            return
        _refuse_unsupported(model)
        wrapped = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        theirs = {weight for each in wrapped for weight in each.parameters()}
        weights = [each for each in parameters if each not in theirs and not is_sharded(each)]
        self._weights = set(weights)
        managed = {part for each in [*wrapped, *self._sharded] for part in each.modules()}
        self._every_pass_communicates = bool(managed)
        self._with_buffers = [m for m in model.modules() if m._buffers and m not in managed]
        _refuse_unlike(weights)
        # A quantized weight has a layout of its own, and was loaded from the same file.
        _broadcast([each for each in weights if each.requires_grad or type(each) is nn.Parameter])
        self.broadcast_buffers()
        sparse = {m.weight for m in model.modules() if getattr(m, "sparse", None) is True}
        trained = [
            each
            for each in weights
            if each.requires_grad and type(each) is nn.Parameter and each not in sparse
        ]
        # A custom step does not say which of its backward passes is the last.
        if workload.step is None and trained:
            self._ddp = DistributedDataParallel(_Weights(trained), find_unused_parameters=True)
            self._in_ddp = set(trained)

    def check_passes(self, count: int) -> None:
        if self._every_pass_communicates and len(counts := set(ranks.gather(count))) > 1:
            raise StabsearchError(
                f"The ranks' batches split into {min(counts)} and {max(counts)} micro-batches, but "
                "each pass of this model needs them all. Give the ranks batches of one size."
            )

    def last_backward(self, loss: Tensor) -> None:
        """Run a step's last backward pass, during which DDP averages the gradients."""
        checkpointed = not (self._ddp is None or self._graph_seen) and _is_reentrant(loss)
        has_graph, reentrant = zip(*ranks.gather((loss.requires_grad, checkpointed)), strict=True)
        self._graph_seen = True
        if any(reentrant):  # DDP cannot see the weights behind it, and would take them for unused
            self._ddp = None
            self._in_ddp = set()
        if all(has_graph):
            (loss if self._ddp is None else self._ddp(loss)).backward()

    def average(self, weights: Sequence[Tensor]) -> None:
        """Average the gradients that nothing else has averaged."""
        if not self._weights:
            return
        left = [
            w for w in weights if w.requires_grad and w in self._weights and w not in self._in_ddp
        ]
        if not left:
            return
        fresh = [w.grad is not None and self._averaged.get(w) != _state(w.grad) for w in left]
        pending = []
        for weight, *is_fresh in zip(left, *ranks.gather(fresh), strict=True):
            if any(is_fresh):
                weight.grad = own = torch.zeros_like(weight) if weight.grad is None else weight.grad
                sent = own if own.is_sparse else own.contiguous()  # NCCL takes no other layout
                work = dist.all_reduce(sent.div_(len(is_fresh)), async_op=True)
                pending.append((weight, own, sent, work))
        for weight, own, sent, work in pending:
            work.wait()
            self._averaged[weight] = _state(own if sent is own else own.copy_(sent))

    def forget_averages(self) -> None:
        self._averaged.clear()

    def broadcast_buffers(self) -> None:
        """Give every rank the running statistics of rank 0, as DDP does."""
        if self._with_buffers:
            buffers = (each for module in self._with_buffers for each in module.buffers(False))
            _broadcast([buffer for buffer in buffers if not is_packed(buffer)])

    def reshard(self, *, interrupted: bool = False) -> None:
        """Free the root's weights, which `fully_shard` keeps after a pass with no backward."""
        for module in self._sharded:
            if interrupted:
                with suppress(Exception):  # only a root that has run has a state to reset
                    module.reset_iter_state()
            module.reshard()


def norm_part(gradients: Sequence[Tensor]) -> Tensor:
    """This rank's part of the norm: the parts' squares add up to the square of the whole."""
    if ranks.world_size() == 1:
        return joint_norm(gradients)
    by_shards = defaultdict(list)
    for gradient in gradients:
        by_shards[_shards(gradient)].append(gradient)
    return joint_norm(
        joint_norm(group) * math.sqrt(shards / ranks.world_size())
        for shards, group in by_shards.items()
    )


def _state(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), gradient._version


def _shards(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 1
    layout = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return int(math.prod(size for size, placement in layout if not placement.is_replicate()))


def _broadcast(tensors: Sequence[Tensor]) -> None:
    if tensors:
        values = [tensor.detach() for tensor in tensors]
        # Backends have no float8.
        values = [each.view(torch.uint8) if _is_float8(each) else each for each in values]
        dist._broadcast_coalesced(
            dist.distributed_c10d._get_default_group(), values, _BROADCAST_BYTES, 0
        )


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _is_reentrant(loss: Tensor) -> bool:
    return any("CheckpointFunction" in node.name() for node in graph_of([loss]))


def _refuse_unsupported(model: nn.Module) -> None:
    if any(map(is_lazy, model.parameters())):
        raise StabsearchError(
            "With `ranks`, lazy layers need their sizes first, as DDP does. Run one batch through "
            "the model in the factory."
        )
    if any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()):
        raise StabsearchError(
            "FullyShardedDataParallel hides the weights from a trial. Shard the model with "
            "`torch.distributed.fsdp.fully_shard`."
        )


def _refuse_unlike(weights: Sequence[Tensor]) -> None:
    shapes = ranks.gather([tuple(weight.shape) for weight in weights])
    if any(each != shapes[0] for each in shapes):
        raise StabsearchError(
            "The ranks built models of different shapes. Build the same model whatever "
            "`trial.rank` is."
        )
