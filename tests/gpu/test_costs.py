"""What a trial costs beyond the job's own loop. Bytes are counted; time is only recorded."""

import pytest
from gpu import beside_the_job
from gpu.meters import peak_of


@pytest.mark.parametrize("name", beside_the_job.SHAPES)
def test_a_trial_needs_at_most_a_tenth_more_memory(device, figures, name):
    shape = beside_the_job.SHAPES[name]
    own, ratios = beside_the_job.memory_ratios(shape, device, lambda work: peak_of(work, device))
    figures.setdefault("peak_memory", {})[name] = {"own_loop_mb": round(own / 2**20, 1), **ratios}
    assert all(0.9 < ratio <= 1.1 for ratio in ratios.values()), ratios


def test_the_loop_is_timed_on_a_model_that_fills_its_steps(device, figures):
    own, ours = beside_the_job.step_seconds(
        (8192, 1024, 6) if device.type == "cuda" else (8, 8, 1), device
    )
    figures["loop"] = {"own_step_ms": round(1000 * own, 2), "overhead": round(ours / own - 1, 3)}
    assert min(own, ours) > 0
