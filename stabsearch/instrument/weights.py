"""Find the weights that require a gradient and are not trained, and whether that looks meant."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stabsearch.core.worker_reports import WeightReport
from stabsearch.instrument import ranks
from stabsearch.instrument.graph import graph_of
from stabsearch.instrument.hooks import hooked
from stabsearch.instrument.side_terms import reached_only_by_side_terms
from stabsearch.instrument.sources import users_line
from stabsearch.instrument.tensors import local_shard, named_tensors
from stabsearch.instrument.watcher import named_parameters, weights_of

# A smaller share of the weights may be cut off by design, as a router is by its argmax.
CUT_OFF_SHARE = 0.1
# Prompt tuning, BitFit and the like leave at least this share out of the optimizer on purpose.
FROZEN_SHARE = 0.6
NUDGE = 0.1
# A nudge matters if it moves the loss by this share. Behind a layer that began at zero, gradients
# are zero for some steps and a nudge does little. So weights with such gradients need more.
MATTERS = 1e-5
MATTERS_WITH_ZEROS = 1e-2
_TORCHS_OWN = vars(nn.Module()).keys()


class WeightWatcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__()
        self._model = model
        self._optimizers = optimizers
        self._optimised = {w for optimizer in optimizers for w in weights_of(optimizer)}
        names: dict[torch.Tensor, str] = {w: name for name, w in self._model.named_parameters()}
        hidden = {w: name for name, w in _in_plain_containers(self._model) if w not in names}
        self._unregistered = hidden.keys()
        self._names = {w: name for w, name in (names | hidden).items() if w.requires_grad}
        # In a pass, `fully_shard` gives each module other tensors.
        self._own = {
            module: set[torch.Tensor](module.parameters(recurse=False))
            for module in self._model.modules()
        }
        self._optimised_in_pass = set(self._optimised)
        self._all = list(dict.fromkeys([*named_parameters([model], optimizers).values(), *hidden]))
        self._with_gradient: set[torch.Tensor] = set()
        self._with_nonzero_gradient: set[torch.Tensor] = set()
        self._under_no_grad: set[torch.Tensor] = set()
        self._behind_checkpoint: set[torch.Tensor] = set()
        self._outside: dict[torch.Tensor, str | None] = {}
        self._start: dict[torch.Tensor, float] = {}
        # Weights in no optimizer, whose module's input came from weights that are in one.
        self._after_trained: set[torch.Tensor] = set()
        # Weights whose optimizer has stepped; and has done so with a gradient that was not zero.
        self._stepped: set[torch.Tensor] = set()
        self._stepped_with_gradient: set[torch.Tensor] = set()
        self._side_terms_only: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one step. Gradients are noted as they arrive, since the step may clear them."""
        with ExitStack() as stack:
            for weight in {*self._names, *self._optimised}:
                if weight.requires_grad and weight.is_leaf and not is_lazy(weight):
                    hook = weight.register_post_accumulate_grad_hook(self._see_gradient)
                    stack.enter_context(hook)
            for optimizer in self._optimizers:
                if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # a wrapper takes no hooks
                    # A closure computes gradients inside the step, which may also clear them.
                    stack.enter_context(optimizer.register_step_pre_hook(self._see_update))
                    stack.enter_context(optimizer.register_step_post_hook(self._see_update))
            with hooked(self._model, self._enter, lambda *_: None), self:
                yield
        self._start = self._start or self._sums()

    def report(self, loss_again: Callable[[], float]) -> WeightReport:
        """Sort the weights that did not train by the reason.

        `loss_again` gives one batch's loss under the present weights, with the same noise.
        """
        for seen in (
            self._with_gradient,
            self._with_nonzero_gradient,
            self._under_no_grad,
            self._behind_checkpoint,
            self._after_trained,
            self._stepped,
            self._stepped_with_gradient,
        ):
            seen |= self._on_any_rank(seen)
        optimised = self._optimised
        with_gradient = self._with_gradient
        now = self._sums()
        # Whatever moves is trained somehow: by a moving average, or by the user's own rule.
        moved = self._on_any_rank({w for w in self._names if now.get(w) != self._start.get(w)})
        still = [weight for weight in self._names if weight not in moved]
        left_out = [w for w in still if w in with_gradient and w not in optimised]
        starved = [w for w in still if w in optimised and w not in with_gradient]
        strays = optimised - with_gradient - set(self._model.parameters()) - self._names.keys()
        report = WeightReport(strays=len(strays), none_trained=not optimised & with_gradient)
        is_minor = _count(left_out) < FROZEN_SHARE * _count(list(self._names))
        by_mistake = left_out and (
            strays
            or report.none_trained
            or self._unregistered & set(left_out)
            # A backbone or a second tower is often frozen by leaving it out. A head is not.
            or (is_minor and self._after_trained & set(left_out))
        )
        if by_mistake:
            report.left_out = self._named(left_out)
        else:
            report.perhaps_frozen = self._named(left_out)
        behind_checkpoint = [weight for weight in starved if weight in self._behind_checkpoint]
        report.behind_checkpoint = bool(behind_checkpoint)
        report.cut_off = self._named(behind_checkpoint or self._cut_off(starved, loss_again))
        report.unused = [name for name in self._named(starved) if name not in report.cut_off]
        report.zeroed = self._named(self._zeroed())
        report.side_terms_only = self._side_terms_only
        places = (line for weight, line in self._outside.items() if weight.grad is not None)
        report.outside = list(dict.fromkeys(filter(None, places)))
        return report

    def _cut_off(
        self, starved: list[torch.Tensor], loss_again: Callable[[], float]
    ) -> list[torch.Tensor]:
        """The weights that the loss depends on, though they get no gradient or only zeros."""
        detached = [weight for weight in starved if weight not in self._under_no_grad]
        flat = (self._optimised & self._with_gradient) - self._with_nonzero_gradient
        zeros = [w for w in self._names if w in flat] if self._with_nonzero_gradient else []
        for weights, least in ((detached, MATTERS), (zeros, MATTERS_WITH_ZEROS)):
            is_sizeable = _count(weights) > CUT_OFF_SHARE * _count(list(self._optimised))
            if is_sizeable and _affect_the_loss(weights, loss_again, least):
                return weights
        return []

    def _zeroed(self) -> list[torch.Tensor]:
        """The weights of each optimizer whose gradients are computed, and are gone by its step."""
        given = self._with_nonzero_gradient & self._stepped
        zeroed = []
        for weights in map(weights_of, self._optimizers):
            if given.intersection(weights) and self._stepped_with_gradient.isdisjoint(weights):
                zeroed += [weight for weight in weights if weight in self._names]
        return zeroed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward and args[0].numel() == 1:
            self._side_terms_only = reached_only_by_side_terms(args[0], self._names)
        for each in args:
            if not (isinstance(each, nn.Parameter) and each.requires_grad):
                continue
            if not (each in self._names or each in self._optimised or each in self._outside):
                self._outside[each] = users_line(traceback.extract_stack())
        return func(*args, **(kwargs or {}))

    def _see_gradient(self, weight: torch.Tensor) -> None:
        self._with_gradient.add(weight)
        if weight.grad is None:  # an update inside the backward pass has already used it
            self._with_nonzero_gradient.add(weight)
            self._stepped_with_gradient.add(weight)
        elif not _is_zero(weight.grad):
            self._with_nonzero_gradient.add(weight)

    def _see_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = weights_of(optimizer)
        self._stepped.update(weights)
        if not all(weight.grad is None or _is_zero(weight.grad) for weight in weights):
            self._stepped_with_gradient.update(weights)

    def _on_any_rank(self, weights: set[torch.Tensor]) -> set[torch.Tensor]:
        """The union of the ranks' sets. A router, or a shard, gives each rank its own view."""
        flags = zip(self._all, *ranks.gather([each in weights for each in self._all]), strict=True)
        return {weight for weight, *found in flags if any(found)}

    def _named(self, weights: Sequence[torch.Tensor]) -> list[str]:
        return [self._names[weight] for weight in weights]

    def _sums(self) -> dict[torch.Tensor, float]:
        return {
            w: float(local_shard(w).abs().nan_to_num().sum()) for w in self._names if not is_lazy(w)
        }

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        if not torch.is_grad_enabled() and module._parameters:
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            reentrant = any(file.endswith("torch/utils/checkpoint.py") for file in files)
            group = self._behind_checkpoint if reentrant else self._under_no_grad
            group.update(self._own.get(module, ()))
        if self._own.get(module, set()) & self._optimised:
            self._optimised_in_pass.update(module.parameters(recurse=False))
        left_out = {w for w in self._own.get(module, ()) if w.requires_grad} - self._optimised
        if left_out - self._after_trained:
            nodes = graph_of(tensor for _, tensor in named_tensors(inputs))
            if any(getattr(node, "variable", None) in self._optimised_in_pass for node in nodes):
                self._after_trained |= left_out


def _is_zero(gradient: torch.Tensor) -> bool:
    values = gradient._values() if gradient.is_sparse else local_shard(gradient)
    return not values.any()


def _count(weights: Sequence[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights if not is_lazy(weight))


def _affect_the_loss(
    weights: Sequence[torch.Tensor], loss_again: Callable[[], float], share: float
) -> bool:
    loss = loss_again()
    again = loss_again()
    shards = [local_shard(weight).data for weight in weights if not is_lazy(weight)]
    originals = [shard.to("cpu", copy=True) for shard in shards]
    for shard in shards:
        shard.add_(torch.randn_like(shard), alpha=NUDGE)
    nudged = loss_again()
    for shard, values in zip(shards, originals, strict=True):
        shard.copy_(values)
    return abs(nudged - loss) > 10 * abs(again - loss) + share * abs(loss)


def _in_plain_containers(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Layers kept in a list or a dict, which `model.parameters()` does not see."""
    for path, module in model.named_modules():
        for attribute, held in vars(module).items():
            if not isinstance(held, list | tuple | Mapping) or attribute in _TORCHS_OWN:
                continue
            for key, item in held.items() if isinstance(held, Mapping) else enumerate(held):
                name = f"{path}.{attribute}[{key!r}]".lstrip(".")
                if isinstance(item, nn.Module):
                    yield from item.named_parameters(name)
                elif isinstance(item, nn.Parameter):
                    yield name, item
