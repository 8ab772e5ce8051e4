"""Follow NaN and Inf through one step, back to the operation that made them.

Each non-finite tensor inherits its origin from its inputs. Masks, and a NaN that the model hides
itself, never reach the loss, so they are not blamed.
"""

import math
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stabsearch.core.worker_reports import Origin, Phase
from stabsearch.instrument.hooks import hooked
from stabsearch.instrument.sources import (
    STEPPER_FILE,
    is_torchs_file,
    is_users_file,
    within_closure,
)
from stabsearch.instrument.tensors import (
    extremes,
    has_nan_or_overflow,
    is_checkable,
    is_finite,
    local_shard,
    named_tensors,
)

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")
# On a GPU these assert that their probabilities are finite, and nothing can be read after that.
_SAMPLERS = ("multinomial", "bernoulli", "poisson")
# These never read their first argument, which may hold garbage. Dropout's mask is made by one.
_IGNORE_FIRST = (
    torch.ops.aten.copy_.default,
    torch.ops.aten.bernoulli_.float,
    torch.ops.aten.bernoulli_.Tensor,
    torch.ops.aten.bernoulli.p,
)
# The origin of a value that another rank made.
_RECEIVED = Origin()


class Tracer(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, parameters: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._model = model
        self._parameters = parameters
        self._origins: dict[int, Origin] = {}
        self._modules: list[tuple[str, torch.nn.Module]] = []
        # Made outside any layer: "forward" if a layer runs after them, or else "loss".
        self._unplaced: list[Origin] = []
        self._overflows: list[Origin] = []
        # The buffers of the latest collective.
        self._shared: set[int] = set()

    @contextmanager
    def following(self, *batches: Any) -> Iterator[None]:
        model = self._model
        known: list[tuple[Phase, Any]] = [
            *(("input", named_tensors(batch)) for batch in batches),
            ("init", self._parameters.items()),
            ("buffer", model.named_buffers()),
        ]
        for phase, tensors in known:
            for name, tensor in tensors:
                if _is_bad(tensor):
                    is_mask = not has_nan_or_overflow(tensor)
                    self._origins[_key(tensor)] = Origin(phase=phase, name=name, is_mask=is_mask)
        # Anomaly mode makes autograd remember each node's source line.
        remembering = torch.autograd.set_detect_anomaly(True, check_nan=False)
        with remembering, hooked(model, self._enter, self._leave), self:
            yield

    def origin_of(self, tensor: torch.Tensor | None) -> Origin:
        """Where a bad tensor came from. With none, as when an operation raised, the latest."""
        self._place("loss")
        if tensor is None:
            made = (o for o in reversed(self._origins.values()) if o is not _RECEIVED)
            return next((origin for origin in made if not origin.is_mask), Origin())
        return replace(self._origins.get(_key(tensor), Origin()))

    def swallowed(self) -> Origin | None:
        """For a step that ended finite: the first value that overflowed fp16 going forward."""
        self._place("loss")
        return next((each for each in self._overflows if each.phase in ("forward", "loss")), None)

    def _enter(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self._modules.append((name, module))
        if module._parameters:
            self._place("forward")

    def _leave(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._modules.pop()

    def _place(self, phase: Phase) -> None:
        for origin in self._unplaced:
            origin.phase = phase
        self._unplaced.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if torch._C._current_autograd_node() is not None:
            self._place("loss")
        if func.is_view:
            return func(*args, **kwargs)
        given = args, {key: value for key, value in kwargs.items() if key != "out"}
        inputs = [tensor for _, tensor in named_tensors(given) if _is_traced(tensor)]
        if func.namespace == "c10d":
            self._share(inputs[-1:] if name.startswith("_") else inputs, inputs)
            return func(*args, **kwargs)
        if name == "copy_" and _key(args[0]) in self._shared:  # how gloo ends a collective
            self._shared.remove(_key(args[0]))
            return func(*args, **kwargs)
        if func in _IGNORE_FIRST:
            inputs = [each for each in inputs if each is not args[0]]
        if name.startswith(_SAMPLERS) and inputs and not is_finite(inputs[-1]):
            raise RuntimeError(f"{name} was given a probability that is NaN or Inf")
        mutates = func._schema.is_mutable
        # Inputs are read before an operation overwrites them, and otherwise only when needed.
        before = self._read(inputs) if mutates else None
        result = func(*args, **kwargs)
        written = kwargs.get("out", args[:1]) if mutates else ()
        outputs = [tensor for _, tensor in named_tensors([result, written])]
        bad = [] if name.startswith(_UNINITIALISED) else [t for t in outputs if _is_bad(t)]
        if bad:
            inherited, largest = before or self._read(inputs)
            origin = self._origin_of_output(name, args, bad, inherited, largest)
            for tensor in bad:
                self._origins[_key(tensor)] = origin
        return result

    def _origin_of_output(
        self, name: str, args: Any, bad: list[torch.Tensor], inherited: list[Origin], largest: float
    ) -> Origin:
        """Blame an operation's `bad` outputs on an input, on a mask, or else on the operation."""
        if fault := next((each for each in inherited if not each.is_mask), None):
            return fault
        has_nan = any(bool(extremes(tensor).isnan().any()) for tensor in bad)
        is_given_inf = any(isinstance(each, float) and math.isinf(each) for each in args)
        if (inherited or is_given_inf) and not has_nan:
            mask = inherited[0] if inherited else self._new(name, bad[0], largest, args)
            mask.is_mask = True
            return mask
        origin = self._new(name, bad[0], largest, args)
        origin.from_mask = bool(inherited)
        # Adding a mask overflows downwards, and does no harm.
        if bad[0].dtype is torch.float16 and not inherited and local_shard(bad[0]).isposinf().any():
            self._overflows.append(origin)
        return origin

    def _share(self, sent: list[torch.Tensor], buffers: list[torch.Tensor]) -> None:
        """Mark a collective's buffers. What it brings is this rank's fault only if it sent one."""
        own = (origin for origin in self._read(sent)[0] if not origin.is_mask)
        self._origins |= dict.fromkeys(map(_key, buffers), next(own, _RECEIVED))
        self._shared = set(map(_key, buffers))

    def _read(self, inputs: list[torch.Tensor]) -> tuple[list[Origin], float]:
        inherited = [self._origins.get(_key(t)) or _older(t) for t in inputs if not is_finite(t)]
        sizes = [float(local_shard(t).abs().nan_to_num(0.0, 0.0, 0.0).max()) for t in inputs]
        return inherited, max(sizes, default=0.0)

    def _new(self, name: str, output: torch.Tensor, largest: float, args: Any) -> Origin:
        origin = Origin(
            phase="forward",
            operation=name.strip("_").removeprefix("foreach_").removesuffix("_forward"),
            dtype=str(output.dtype).removeprefix("torch."),
            largest_input=largest,
            **_details(name, output, args),
        )
        stack = traceback.extract_stack()
        node: Any = torch._C._current_autograd_node()
        if node is not None:
            origin.phase = "backward"
            origin.operation = node.name()
            stack_text = "".join(node.metadata.get("traceback_", []))
        else:
            stack_text = "".join(traceback.format_list(stack))
            origin.module, module = self._modules[-1] if self._modules else (None, None)
            if any(map(_is_optimizer_step, within_closure(stack))):
                origin.phase = "update"
            elif "loss" in name or isinstance(module, torch.nn.modules.loss._Loss):
                origin.phase = "loss"
            elif module is None or module is self._model or not module._parameters:
                self._unplaced.append(origin)
        origin.source = _source_line(stack_text)
        return origin


def _older(tensor: torch.Tensor) -> Origin:
    """The origin of a value from before this step. An Inf is a constant mask, and a NaN is data."""
    if not extremes(tensor).isnan().any():
        return Origin(is_mask=True)
    line = _source_line("".join(traceback.format_stack()))
    return Origin(phase="input", name=f"a tensor of shape {tuple(tensor.shape)}", source=line)


def _is_optimizer_step(frame: traceback.FrameSummary) -> bool:
    """Whether the frame is in torch.optim, which wraps the `step` of a user's optimizer too."""
    return is_torchs_file(frame.filename) and Path(frame.filename).parent.name == "optim"


def _source_line(stack_text: str) -> str | None:
    """The innermost line of the user's code, from below the training loop."""
    frames = _FRAME.findall(stack_text.rpartition(STEPPER_FILE)[2])
    for filename, line, code in reversed(frames):
        if is_users_file(filename):
            return f"{Path(filename).name}:{line}: {code.strip()}"
    return None


def _details(name: str, output: torch.Tensor, args: Any) -> dict[str, Any]:
    rows = (~local_shard(output).isfinite()).nonzero()
    if name == "_ctc_loss" and output.dim() == 1:
        row = int(rows[0, 0])
        return {"input_length": int(args[2][row]), "target_length": int(args[3][row])}
    if name.startswith("nll_loss") and "forward" in name:
        return {"no_supervised_token": bool((args[1] == args[4]).all())}
    return {"row": int(rows[0, -2])} if "softmax" in name and output.dim() > 1 else {}


def _is_traced(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() and is_checkable(tensor) and tensor.layout is torch.strided):
        return False
    # `fully_shard` frees the memory of a weight that it has gathered, and keeps the tensor.
    shard = local_shard(tensor)
    return shard.numel() > 0 and shard.untyped_storage().nbytes() > 0


def _is_bad(tensor: torch.Tensor) -> bool:
    return _is_traced(tensor) and not is_finite(tensor)


def _key(tensor: torch.Tensor) -> int:
    """Views share their storage, and so their origin."""
    return local_shard(tensor).untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
