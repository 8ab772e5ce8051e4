"""Sample what grows slowly before a late failure: activations, logits and arguments of exp."""

import traceback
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
from stabsearch.instrument.sources import users_line
from stabsearch.instrument.tensors import local_values, named_tensors

# Scores below this are masks, not logits.
MASKED = -1e4
SAMPLED_QUERIES = 128
_SOFTMAX = (F.softmax, torch.softmax, torch.Tensor.softmax)
_ATTENTION = {F.scaled_dot_product_attention, F.multi_head_attention_forward, *_SOFTMAX}
_OVER_CLASSES = {F.cross_entropy, F.log_softmax, torch.log_softmax, torch.Tensor.log_softmax}
_EXPONENTIALS = {"exp", "exp_", "expm1", "special_expm1", "cosh", "sinh"}
# Products that a model may compute outside any layer.
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "linear"}
# How often a long trial is sampled, and a replay.
TREND_SAMPLES = 24
REPLAY_SAMPLES = 25
# A sampled step is slow, so they are at least this far apart.
LEAST_TREND_GAP = 10


def is_trend_step(spec: TrialSpec, step: int) -> bool:
    every = max(min(LEAST_TREND_GAP, spec.steps), spec.steps // TREND_SAMPLES)
    is_long = spec.kind in (Kind.LONGER, Kind.CONFIRM, Kind.FIX)
    return (is_long or (spec.is_rescue and spec.kind.is_trial)) and step % every == 0


def is_replay_sample(spec: TrialSpec, step: int) -> bool:
    return step in (1, spec.steps) or step % max(1, spec.steps // REPLAY_SAMPLES) == 0


class Peaks(TorchFunctionMode):
    """The largest value of each kind in the passes that it sees, and the place of each."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model = model
        self._running: list[str] = []
        self._seen: dict[str, list[tuple[str, tuple[torch.Tensor, torch.Tensor]]]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with hooked(self._model, self._enter, self._leave), self:
            yield

    def _read(self, kind: str) -> list[tuple[str, float]]:
        seen = self._seen.get(kind, [])
        if not seen:
            return []
        device = seen[0][1][0].device
        ends = torch.stack([end.to(device) for _, pair in seen for end in pair]).float()
        peaks = ends.abs().nan_to_num(0.0, 0.0, 0.0).view(-1, 2).amax(1).tolist()
        return [(name, peak) for (name, _), peak in zip(seen, peaks, strict=True)]

    def record(self, step: int, result: TrialResult) -> None:
        for kind in self._seen:
            layer, value = max(self._read(kind), key=itemgetter(1))
            result.trends.setdefault(kind, []).append([step, value])
            result.trend_layers[kind] = layer

    def record_in_replay(self, step: int, replay: Replay) -> None:
        replay.activations = {}
        for layer, value in self._read("activation"):
            replay.activations[layer] = max(value, replay.activations.get(layer, 0.0))
        if logits := self._read("attention_logit"):
            replay.attention_logits[step] = max(logits, key=itemgetter(1))

    def _enter(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self._running.append(name)

    def _leave(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._running.pop()
        # Only a layer's own result: what blocks pass along includes masks.
        if module._modules:
            return
        with torch._C.DisableTorchFunction():
            self._note_floats("activation", name, output)
            if getattr(output, "dtype", None) is torch.float16:
                # Autocast turns the inputs of an fp16 operation into fp16 too.
                self._note_floats("fp16_value", name, [output, inputs])

    def _note_floats(self, kind: str, place: str, tensors: Any) -> None:
        for _, tensor in named_tensors(tensors):
            if tensor.is_floating_point() and tensor.numel() and not tensor.is_sparse:
                self._note(kind, place, tensor)

    def _note(self, kind: str, name: str, values: torch.Tensor) -> None:
        values = local_values(values)
        self._seen.setdefault(kind, []).append((name, (values.amin(), values.amax())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # An unusual call is not worth failing a trial for.
        with torch.no_grad(), suppress(RuntimeError, LookupError, TypeError):
            self._note_arguments(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _PRODUCTS and getattr(result, "dtype", None) is torch.float16:
            self._note_floats("fp16_value", self._place(), result)
        return result

    def _note_arguments(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if func in _ATTENTION:
            logits = _attention_logits(func, args, kwargs)
            if logits is not None:
                self._note("attention_logit", "".join(self._running[-1:]), logits)
        elif func in _OVER_CLASSES:
            classes = 1 if func is F.cross_entropy else kwargs.get("dim", args[-1])
            self._note("output_logit", self._place(), _typical_logit(args[0], classes))
        elif name in _EXPONENTIALS:
            argument = args[0].abs() if name.endswith("h") else args[0]
            is_fp16 = (
                args[0].dtype is torch.float16 and func(args[0].new_zeros(1)).dtype is torch.float16
            )
            kind = "fp16_exp_argument" if is_fp16 else "exp_argument"
            self._note(kind, _line() or self._place(), argument.amax().clamp_min(0))

    def _place(self) -> str:
        return "".join(self._running[-1:]) or _line()


def _line() -> str:
    return users_line(traceback.extract_stack()) or ""


def _typical_logit(logits: torch.Tensor, classes: int) -> torch.Tensor:
    """The median of the rows' top logits. Rounding at that size moves every probability."""
    return local_values(logits).amax(classes).float().abs().median()


def _attention_logits(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    if func is F.scaled_dot_product_attention:
        query, key = args[:2] if len(args) > 1 else (kwargs["query"], kwargs["key"])
        if query.dim() > 2 and (groups := query.shape[-3] // key.shape[-3]) > 1:
            key = key[:2].repeat_interleave(groups, dim=-3)
        return _scores(query[:2], key[:2], kwargs.get("scale"))
    if func is F.multi_head_attention_forward and args[5] is not None:
        heads = args[4]
        weights = args[5].chunk(3)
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
