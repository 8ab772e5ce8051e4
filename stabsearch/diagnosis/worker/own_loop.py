"""Replay a framework's own loop, and name the samples of the batch at which it fails."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from stabsearch.core.experiment import Experiment
from stabsearch.core.trial import TrialResult
from stabsearch.diagnosis.worker.bad_batch import bad_batch
from stabsearch.diagnosis.worker.indices import users_indices
from stabsearch.diagnosis.worker.shrink import BatchTester
from stabsearch.instrument import ranks
from stabsearch.runners.attached.trial import TrialRun
from stabsearch.runners.factory.assembly import assemble
from stabsearch.runners.factory.data import fetch
from stabsearch.runners.factory.own_loop import OwnLoop
from stabsearch.runners.factory.stepper import Stepper

# A loader draws ahead of its loop, by this many batches at most.
RECENT_BATCHES = 64
# A smaller batch is filled up to this size, so that a bad sample stands out among sound ones.
LEAST_COMPANY = 8


def replay_own_loop(loop: OwnLoop, experiment: Experiment, result: TrialResult) -> None:
    drawn: deque[list[int]] = deque(maxlen=RECENT_BATCHES)
    with _drawing(experiment, drawn):
        loop.run(TrialRun, result)
    is_traced = result.replay and experiment.trace_step and result.outcome.failed
    if is_traced and result.phase in ("loss", "backward") and ranks.world_size() == 1:
        _name_samples(loop, list(drawn), result)


@contextmanager
def _drawing(experiment: Experiment, drawn: deque[list[int]]) -> Iterator[None]:
    """Note each batch's positions in its data set, and change them as the experiment asks."""
    next_index: Any = _BaseDataLoaderIter._next_index
    left_out = set(experiment.without_samples)

    def noting(batches: Any) -> Any:
        positions = next_index(batches)
        if not (isinstance(positions, list) and all(isinstance(at, int) for at in positions)):
            return positions
        if experiment.first_batch and not drawn:
            positions = list(experiment.first_batch)
        if left_out:
            data = batches._dataset
            sound = (at for at in range(len(data)) if users_indices(data, [at])[0] not in left_out)
            named = zip(positions, users_indices(data, positions), strict=True)
            positions = [next(sound, at) if index in left_out else at for at, index in named]
        drawn.append(positions)
        return positions

    _BaseDataLoaderIter._next_index = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        _BaseDataLoaderIter._next_index = next_index  # type: ignore[method-assign]


def _name_samples(loop: OwnLoop, drawn: list[list[int]], result: TrialResult) -> None:
    """Find the failing batch among those drawn, and its bad samples.

    The run was stopped before its update, so the weights are those that met the batch.
    """
    if not (drawn and result.replay and (samples := loop.workload.loop.samples())):
        return
    with assemble(samples, loop.spec, loop.precision, loop.fallbacks) as assembly:
        stepper = Stepper(assembly)
        tester = BatchTester(stepper, lambda: loop.on_step(result.steps))
        recent = [each for each in reversed(drawn) if max(each) < len(samples.data)]
        if failing := next((each for each in recent if tester.fails(fetch(samples, each))), None):
            company = dict.fromkeys(itertools.chain(failing, *recent))
            bad = fetch(samples, list(company)[: max(len(failing), LEAST_COMPANY)])
            bad = bad if tester.fails(bad) else fetch(samples, failing)
            others = (step[0] for step in itertools.islice(tester.steps(1), 3))
            rows = tester.bad_rows(bad)
            if rows is not None or any(tester.fails(each) is False for each in others):
                result.replay.batch = bad_batch(samples.data, bad, rows)
                result.replay.data_size = len(samples.data)
        result.extra_steps += stepper.extra_steps
