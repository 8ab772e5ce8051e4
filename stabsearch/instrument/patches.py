"""Wrap torch's backward pass, optimizers, scaler and clipping, and send them to the active tap.

Without an active tap, each wrapper only calls what it wraps.
"""

import functools
import inspect
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from stabsearch.instrument.randomness import seed_everything, seed_of_rank
from stabsearch.instrument.tap import Tap

Function = Callable[..., Any]
_SEED_SPAN = 2**32
_SEEDERS = [
    (torch, "manual_seed"),
    (torch.random, "manual_seed"),
    (torch.cuda, "manual_seed"),
    (torch.cuda, "manual_seed_all"),
    (np.random, "seed"),
    (random, "seed"),
]
_CLIPPERS = ("clip_grad_norm_", "clip_grads_with_norm_")

_tap: Tap | None = None
_is_seeding = False


def activate(tap: Tap | None, *, rank: int = 0, seeds: bool = True) -> None:
    """Send torch's events to this tap, or to none.

    With `seeds`, a job that is steered to a seed is given it now, in case it sets none.
    """
    global _tap
    install()
    _tap = None
    if tap:
        steering = tap.steerer.steering
        if seeds and steering.seed_offset is not None:
            seed_everything(seed_of_rank(steering.seed_offset, rank))
        if steering.precision:
            _install_precision()
    _tap = tap


@functools.cache
def install() -> None:
    """Wrap torch. Call it before importing libraries, which may keep the functions they find."""
    torch.autograd.backward = _tapped_backward(torch.autograd.backward)
    _wrap(Optimizer, "__init__", _build_optimizer)
    _wrap(torch.amp.GradScaler, "scale", _scale)
    _wrap(torch.amp.GradScaler, "step", _scaled_step)
    _wrap(torch.amp.GradScaler, "update", _update_scale)
    for name in _CLIPPERS:
        if hasattr(torch.nn.utils, name):
            _wrap(torch.nn.utils, name, _clip)
    for owner, name in _SEEDERS:
        _wrap(owner, name, _seed)


@functools.cache
def _install_precision() -> None:
    _wrap(torch.autocast, "__init__", _build_autocast)
    _wrap(torch.amp.GradScaler, "__init__", _build_scaler)


def _wrap(owner: Any, name: str, handler: Function) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _tap is None:
            return original(*args, **kwargs)
        return handler(_tap, original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _tapped_backward(original: Function) -> Function:
    def tapped(*args: Any, **kwargs: Any) -> None:
        assert _tap
        _tap.backward(original, *args, **kwargs)

    # A compiled function may call `backward`, and the compiler must not follow it into the tap.
    uncompiled = _disable_dynamo(tapped)

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if _tap is None:
            return original(*args, **kwargs)
        if torch.compiler.is_compiling():
            return uncompiled(*args, **kwargs)
        return _tap.backward(original, *args, **kwargs)

    return backward


def _build_optimizer(tap: Tap, original: Function, optimizer: Any, *args: Any, **kw: Any) -> None:
    original(optimizer, *args, **kw)
    tap_steps_of(type(optimizer))
    tap.adopt(optimizer)


def tap_steps_of(kind: Any) -> None:
    """Wrap the class's `step` twice: inside the hooks that torch runs around it, and outside."""
    if getattr(kind.step, "is_tapped", False):
        return
    plain = kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step

    @functools.wraps(plain)
    def inside(*args: Any, **kwargs: Any) -> Any:
        if _tap is None:
            return plain(*args, **kwargs)
        return _tap.update(plain, *args, **kwargs)

    hooked = Optimizer.profile_hook_step(inside)

    @functools.wraps(plain)
    def outside(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _tap is not None and torch.compiler.is_compiling():
            _refuse_compiled_step()
        if _tap is None:
            return hooked(optimizer, *args, **kwargs)
        return _tap.around_update(lambda: hooked(optimizer, *args, **kwargs), optimizer)

    vars(outside).update(hooked=True, is_tapped=True)
    kind.step = outside


def _refuse_compiled_step() -> bool:
    if _tap:
        _tap.listener.cannot_attach("its optimizer's step is compiled")
    return True


# The compiler then calls it while tracing. `assume_constant_result` would import the compiler.
vars(_refuse_compiled_step).update(_dynamo_marked_constant=True)


def _scale(tap: Tap, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    tap.scaled(scaler)
    return original(scaler, *args, **kwargs)


def _scaled_step(
    tap: Tap, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    run = functools.partial(original, scaler, optimizer, *args, **kwargs)
    return tap.around_scaled_update(run, optimizer) if scaler is tap.scaler else run()


def _update_scale(tap: Tap, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    if scaler is tap.scaler and tap.is_skipped:  # a bad batch says nothing of the scale
        args = (tap.loss_scale,)
        kwargs = {}
    original(scaler, *args, **kwargs)
    if scaler is tap.scaler:
        tap.scale_updated()


def _clip(tap: Tap, original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Clip to the swept norm, if there is one, in place of the job's own."""
    if limit := tap.steerer.steering.max_grad_norm:
        kwargs.pop("max_norm", None)
        args = (limit, *args[1:])
    return original(parameters, *args, **kwargs)


def _seed(tap: Tap, original: Function, *args: Any, **kwargs: Any) -> Any:
    global _is_seeding
    offset = tap.steerer.steering.seed_offset
    given = [*args, *kwargs.values()]
    if _is_seeding or not (offset and len(given) == 1 and isinstance(given[0], int | np.integer)):
        return original(*args, **kwargs)
    _is_seeding = True  # torch.manual_seed calls each device's
    try:
        return original((int(given[0]) + offset) % _SEED_SPAN)
    finally:
        _is_seeding = False


def _build_autocast(tap: Tap, original: Function, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    precision = tap.steerer.steering.precision
    if precision == "fp32":
        call.arguments["enabled"] = False
    elif precision and call.arguments.get("dtype") is not torch.float32:
        call.arguments["dtype"] = torch.bfloat16
    original(*call.args, **call.kwargs)


def _build_scaler(tap: Tap, original: Function, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    if tap.steerer.steering.precision:
        call.arguments["enabled"] = False
    original(*call.args, **call.kwargs)
