"""`ss.cached`: load once per worker."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from stabsearch.hook.install import phase

P = ParamSpec("P")
R = TypeVar("R")


class _Memo(dict[Any, Any]):
    """Travels to workers empty: what a notebook has loaded may be huge, or not picklable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()


def cached(load: Callable[P, R]) -> Callable[P, R]:
    """Run `load` once per worker for each set of arguments.

    It runs under a fixed seed of its own, so that every worker loads the same thing and a
    trial draws the same numbers on a cold worker as on a warm one.
    """
    memo = _Memo()

    @functools.wraps(load)
    def load_once(*args: P.args, **kwargs: P.kwargs) -> R:
        from stabsearch.instrument.randomness import borrowed_randomness

        key: Any = (args, tuple(sorted(kwargs.items())))
        try:
            hash(key)
        except TypeError:
            key = cloudpickle.dumps(key)
        if key not in memo:
            with borrowed_randomness(0), phase("loading"):
                memo[key] = load(*args, **kwargs)
        loaded: R = memo[key]
        return loaded

    return load_once
