"""What a trial costs beyond the job's own loop. Bytes are counted; time is only recorded."""

from functools import partial

import pytest
from gpu import beside_the_job
from gpu.meters import peak_of, waits_per_step

from stabsearch.core.trial import Kind


@pytest.mark.parametrize("name", beside_the_job.SHAPES)
def test_a_trial_needs_at_most_a_tenth_more_memory(device, figures, name):
    shape = beside_the_job.SHAPES[name]
    own, ratios = beside_the_job.memory_ratios(shape, device, lambda work: peak_of(work, device))
    figures.setdefault("peak_memory", {})[name] = {"own_loop_mb": round(own / 2**20, 1), **ratios}
    assert all(0.9 < ratio <= 1.1 for ratio in ratios.values()), ratios


def test_a_transformers_step_waits_once_and_its_time_is_recorded(device, figures):
    shape = (8192, 1024, 6) if device.type == "cuda" else (8, 8, 1)
    own, ours = beside_the_job.step_seconds(shape, device)
    figures["loop"] = {"own_step_ms": round(1000 * own, 2), "overhead": round(ours / own - 1, 3)}
    run = partial(beside_the_job.trial, shape, device, 20, Kind.SEARCH, False)
    assert waits_per_step(run, device) == 1
