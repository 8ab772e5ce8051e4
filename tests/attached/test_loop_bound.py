"""A loop's length, from the script's own variables."""

from argparse import Namespace

import pytest

from stabsearch.runners.attached import loop_bound
from stabsearch.runners.attached.loop_bound import LoopBound

BY_STEPS = """
for step in range(start, 10**9):
    look(step - start + 1)
"""
BY_EPOCHS = """
for epoch in range(10**9):
    for batch in range(7):
        look(7 * epoch + batch + 1)
"""
# As in PPO: `num_iterations` counts rollouts, each of which is several updates.
BY_ROLLOUTS = """
for iteration in range(10**9):
    for update in range(4):
        look(4 * iteration + update + 1)
"""


class Trainer:
    def __init__(self, **config):
        self.config = config


class Lazy:
    def __getattribute__(self, name):
        raise RuntimeError("it was woken")


def length_of(loop, steps_per_epoch=None, start=0, **names):
    bounds = []

    def look(step):
        if step == 1:
            bounds.append(LoopBound(step))
        if step == 41:
            raise StopIteration(bounds[0].steps_left(step, steps_per_epoch))

    with pytest.raises(StopIteration) as stop:
        exec(compile(loop, "/project/train.py", "exec"), {"look": look, "start": start, **names})
    return stop.value.value


@pytest.fixture(autouse=True)
def _only_the_loop_is_the_scripts(monkeypatch):
    others = (*loop_bound._NOT_THE_SCRIPTS, __file__)
    monkeypatch.setattr(loop_bound, "_NOT_THE_SCRIPTS", others)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"args": Namespace(max_steps=5000, warmup_steps=9000)}, (5000, "max_steps")),
        ({"max_iters": 600_000, "eval_iters": 200, "lazy": Lazy()}, (600_000, "max_iters")),
        ({"self": Trainer(num_train_steps=800)}, (800, "num_train_steps")),
        ({"NUM_STEPS": 1000, "max_steps": 30_000}, (30_000, "max_steps")),
        ({"max_steps": 50_000, "start": 40_000}, (10_000, "max_steps")),
        ({"args": Namespace(max_steps=-1, num_steps=8)}, None),
    ],
)
def test_a_bound_in_steps(names, expected):
    assert length_of(BY_STEPS, **names) == expected


def test_a_bound_in_epochs_needs_an_epochs_steps():
    config = Namespace(num_epochs=40, warmup_epochs=90)
    assert length_of(BY_EPOCHS, 7, config=config) == (280, "num_epochs")
    assert length_of(BY_EPOCHS, config=config) == (pytest.approx(280, rel=0.2), "num_epochs")
    assert length_of(BY_STEPS, config=config) is None


def test_a_bound_on_something_other_than_our_steps_is_measured_by_its_counter():
    args = Namespace(num_iterations=250, num_steps=128)
    assert length_of(BY_ROLLOUTS, args=args) == (1000, "num_iterations")
