"""The first look at a script reads its own settings, or says why it cannot be attached to."""

import sys

import pytest

from stabsearch.core.attachment import REFUSED
from stabsearch.runners.attached.rate_check import TINY_UPDATES


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["hand", "lambda"])
def test_the_real_warmup_and_the_decay_are_read(scripts, schedule):
    own = scripts.look(f"--schedule {schedule} --warmup 70 --steps 200 --lr 0.02", 200).survey
    assert (own.lr, own.warmup_steps, own.peaks) == (0.02, 70, [[0.02]])
    assert own.schedule.shape[-1] < 0.01 and own.schedule.shape[7] > 0.98
    assert own.steps == TINY_UPDATES


@pytest.mark.slow
def test_a_long_schedule_that_is_set_by_hand_is_followed_to_its_peak(scripts):
    steps = 10_000_000
    own = scripts.look(f"--schedule hand --warmup 300 --steps {steps}").survey
    assert (own.warmup_steps, own.job_steps, own.length_source) == (300, steps, "its `steps`")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "steps", "source"),
    [
        ("--steps 150", 150, "its loop"),
        ("--steps 200000 --schedule cosine", 200_000, "its scheduler"),
    ],
)
def test_the_length_is_taken_from_the_script(scripts, flags, steps, source):
    own = scripts.look(flags).survey
    assert (own.job_steps, own.length_source) == (steps, source)


def test_the_first_optimizer_gives_the_rate(scripts):
    own = scripts.look("--optimizer muon --lr 0.02 --precision bf16 --steps 50").survey
    assert own.lr == 0.02 and own.optimizers.classes == ["Muon", "AdamW"]
    assert own.precision == "bf16-mixed" and not own.evaluates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        ("by_hand", "not updated by a torch.optim.Optimizer"),
        ("half_by_hand", "updated outside its torch optimizers"),
        ("own_rate", "OwnRate does not take its rate from its param_groups"),
        ("compiled", "its optimizer's step is compiled"),
    ],
)
def test_a_rate_that_would_not_take_effect_is_refused(scripts, optimizer, reason):
    result = scripts.look(f"--optimizer {optimizer}")
    assert result.message == REFUSED and reason in result.detail and "{lr}" in result.detail


@pytest.mark.slow
def test_a_python_that_ignores_the_hook_is_refused(scripts):
    result = scripts.look("--steps 20", launcher=[sys.executable, "-I"])
    assert result.message == REFUSED and "python -I" in result.detail


def test_a_program_that_is_not_pytorch_is_refused_while_it_runs(scripts):
    endless = "import itertools\nfor n in itertools.count(1): print('step', n, 'loss', 1 / n)"
    (scripts.folder / "endless.py").write_text(endless)
    assert "may not be PyTorch" in scripts.look("", script="endless.py").detail


@pytest.mark.slow
def test_deepspeeds_engine_is_refused(scripts):
    source = (scripts.folder / "train.py").read_text()
    engine = "class DeepSpeedEngine(nn.Module): ...\nengine = DeepSpeedEngine()\nnet = Net()"
    (scripts.folder / "engine.py").write_text(source.replace("net = Net()", engine))
    assert "DeepSpeed" in scripts.look("", script="engine.py").detail
