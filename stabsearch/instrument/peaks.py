"""Sample what grows slowly before a late failure: activations and attention logits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.core.worker_reports import Replay
from stabsearch.instrument.hooks import hooked
from stabsearch.instrument.tensors import local_values, named_tensors

# Scores below this are masks, not logits.
MASKED = -1e4
SAMPLED_QUERIES = 128
_SOFTMAX = (F.softmax, torch.softmax, torch.Tensor.softmax)
_ATTENTION = {F.scaled_dot_product_attention, F.multi_head_attention_forward, *_SOFTMAX}
# How often a long trial is sampled, and a replay.
TREND_SAMPLES, REPLAY_SAMPLES = 16, 25


def is_trend_step(spec: TrialSpec, step: int) -> bool:
    every = max(min(20, spec.steps), spec.steps // TREND_SAMPLES)
    return spec.kind in (Kind.LONGER, Kind.CONFIRM, Kind.FIX) and step % every == 0


def is_replay_sample(spec: TrialSpec, step: int) -> bool:
    return step in (1, spec.steps) or step % max(1, spec.steps // REPLAY_SAMPLES) == 0


class Peaks(TorchFunctionMode):
    """The largest activation and attention logit of the passes that it sees, and their modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model = model
        self._running: list[str] = []
        self._seen: dict[str, list[tuple[str, tuple[torch.Tensor, torch.Tensor]]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with hooked(self._model, self._enter, self._leave), self:
            yield

    def largest(self) -> dict[str, tuple[str, float]]:
        """For "activation" and "attention_logit": the module, and the magnitude."""
        return {kind: max(self._read(kind), key=itemgetter(1)) for kind in self._seen}

    def _read(self, kind: str) -> list[tuple[str, float]]:
        seen = self._seen.get(kind, [])
        if not seen:
            return []
        device = seen[0][1][0].device
        ends = torch.stack([end.to(device) for _, pair in seen for end in pair]).float()
        peaks = ends.abs().nan_to_num(0.0, 0.0, 0.0).view(-1, 2).amax(1).tolist()
        return [(name, peak) for (name, _), peak in zip(seen, peaks, strict=True)]

    def record(self, step: int, result: TrialResult) -> None:
        for name, (layer, value) in self.largest().items():
            result.trends.setdefault(name, []).append([step, value])
            result.trend_layers[name] = layer

    def record_in_replay(self, step: int, replay: Replay) -> None:
        replay.activations = self.activations()
        if logit := self.largest().get("attention_logit"):
            replay.attention_logits[step] = logit

    def activations(self) -> dict[str, float]:
        """The largest output of each layer."""
        largest: dict[str, float] = {}
        for name, value in self._read("activation"):
            largest[name] = max(value, largest.get(name, 0.0))
        return largest

    def _enter(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self._running.append(name)

    def _leave(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._running.pop()
        # Only a layer's own result: what blocks pass along includes masks.
        if module._modules:
            return
        with torch._C.DisableTorchFunction():
            for _, tensor in named_tensors(output):
                if tensor.is_floating_point() and tensor.numel() and not tensor.is_sparse:
                    self._note("activation", name, tensor)

    def _note(self, kind: str, name: str, values: torch.Tensor) -> None:
        values = local_values(values)
        self._seen.setdefault(kind, []).append((name, (values.amin(), values.amax())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ATTENTION:
            # An unusual call is not worth failing a trial for.
            with torch.no_grad(), suppress(RuntimeError, LookupError, TypeError):
                logits = _attention_logits(func, args, kwargs)
                if logits is not None:
                    self._note("attention_logit", "".join(self._running[-1:]), logits)
        return func(*args, **kwargs)


def _attention_logits(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    if func is F.scaled_dot_product_attention:
        query, key = args[:2] if len(args) > 1 else (kwargs["query"], kwargs["key"])
        if query.dim() > 2 and (groups := query.shape[-3] // key.shape[-3]) > 1:
            key = key[:2].repeat_interleave(groups, dim=-3)
        return _scores(query[:2], key[:2], kwargs.get("scale"))
    if func is F.multi_head_attention_forward and args[5] is not None:
        heads, weights = args[4], args[5].chunk(3)
        query, key = (
            F.linear(x[:, :2] if x.dim() > 2 else x, weight)
            .unflatten(-1, (heads, -1))
            .movedim(0, -2)
            for x, weight in zip(args[:2], weights, strict=False)
        )
        return _scores(query[:2], key[:2], None)
    if func in _SOFTMAX:
        scores: torch.Tensor = args[0]
        if scores.dim() > 2 and scores.shape[-1] == scores.shape[-2]:
            scores = scores[:2, ..., -SAMPLED_QUERIES:, :]
            return scores.float().masked_fill(scores <= MASKED, 0.0)
    return None


def _scores(query: torch.Tensor, key: torch.Tensor, scale: float | None) -> torch.Tensor:
    with torch.autocast(query.device.type, enabled=False):
        scores = query[..., -SAMPLED_QUERIES:, :].float() @ key.float().mT
    scaled: torch.Tensor = scores * (scale or query.shape[-1] ** -0.5)
    return scaled
