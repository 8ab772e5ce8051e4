"""What a script's exits, restarts, warnings and unpassed settings do to its verdict."""

import json
import sys

import pytest
import yaml
from inline import check, search, spec_of

import stabsearch as ss
from stabsearch.core.command import Command
from stabsearch.runners.script.run_script import run_script_trial

# Gradient descent that diverges above a rate of 2 / 8. Each test adds a line to its loop.
DESCENT = """
import os, random, signal, sys, warnings
lr, seed = float(sys.argv[1]), int(sys.argv[2])
random.seed(seed)
x = 1.0
for step in {steps}:
    error = x - random.gauss(0, 0.01)
    x -= lr * 8 * error
    loss = 4 * error * error
    {line}
    print("step %d loss %.6g" % (step, loss))
"""


@pytest.fixture
def script(tmp_path):
    def command(line="pass", steps="range(1, 10**9)"):
        (tmp_path / "train.py").write_text(DESCENT.format(line=line, steps=steps))
        return [sys.executable, "-S", str(tmp_path / "train.py"), "{lr}", "{seed}"]

    return command


def checked(command, tmp_path, lr=0.01, **baseline):
    return check(None, tmp_path / "out", command=command, baseline={"lr": lr} | baseline)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "words", "where"),
    [
        ("sys.exit(3)", "The script exited with code 3", None),
        ("sys.exit(0)", "It exited at step 69", None),
        ("raise ValueError('bad box\\n[0, 0]')", "ValueError: bad box.", "train.py:10"),
    ],
)
def test_an_exit_on_some_seeds_is_a_no_go(script, tmp_path, action, words, where):
    result = checked(script(f"if step == 70 and seed % 2: {action}"), tmp_path)
    found = result.diagnoses[0]
    assert (result.baseline.verdict, result.baseline.fixes) == ("no_go", [])
    assert (found.cause, found.step, found.where) == ("exception", 69, where)
    assert words in found.finding


@pytest.mark.slow
def test_a_kill_from_outside_earns_another_try_on_the_same_seed(script, tmp_path):
    once = f"if step == 70 and not os.path.exists(mark := {str(tmp_path / 'mark')!r}):"
    command = script(f"{once} os.mkdir(mark); os.kill(os.getpid(), 9)")
    config = {"command": command, "baseline": {"lr": 0.01}, "writable": str(tmp_path)}
    result = check(None, tmp_path / "out", **config)
    assert (tmp_path / "mark").exists()
    assert (result.baseline.verdict, result.baseline.runs, result.warnings) == ("go", 3, [])


@pytest.mark.slow
def test_a_script_that_dies_before_its_first_loss_at_high_rates_is_still_reported(script, tmp_path):
    command = script("if 0.1 < lr < 100: sys.exit(1)")
    for _ in range(2):
        result = search(None, tmp_path / "out", command=command, budget={"trials": 14})
        assert result.recommended.lr < 0.1 and "error" in result.outcomes


@pytest.mark.parametrize(
    ("steps", "ran"),
    [("range(901, 1001)", 100), ("range(910, 1001, 10)", 100), ("range(10, 1001, 10)", 1000)],
)
def test_a_resumed_script_is_credited_with_the_steps_that_it_ran(script, tmp_path, steps, ran):
    command = Command(argv=tuple(script(steps=steps)))
    result = run_script_trial(command, tmp_path, spec_of(steps=1000), lambda step: None)
    assert (result.steps, result.ended_early) == (ran, ran < 1000)


@pytest.mark.slow
def test_settings_that_were_never_passed_are_neither_recommended_nor_judged(script, tmp_path):
    result = checked(script(), tmp_path, batch_size=4096, warmup_steps=5)
    written = yaml.safe_load((tmp_path / "out/recommended.yaml").read_text())
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (
        written
        == report["recommended"]
        == report["baseline"]["settings"]
        == {"lr": 0.01, "params": {}}
    )
    assert "neither recommended nor judged: warmup_steps, precision, batch_size" in result.verbose()
    ss.Guard(None, None, sweep=tmp_path / "out")


@pytest.mark.slow
def test_its_warnings_are_shown_and_a_broadcast_loss_is_a_fault(script, tmp_path):
    def warning(shape):
        return (
            f"warnings.warn('Using a target size (torch.Size({shape})) that is different to the "
            "input size (torch.Size([32])).')"
        )

    harmless = checked(script(warning([1])), tmp_path / "harmless")
    assert harmless.baseline.verdict == "go"
    assert [each.endswith("(train.py:10)") for each in harmless.warnings] == [True]
    broadcast = checked(script(warning([32, 1])), tmp_path / "broadcast")
    assert (broadcast.baseline.verdict, broadcast.diagnoses[0].cause) == ("no_go", "not_learning")


@pytest.mark.slow
def test_a_fine_tune_that_its_noise_hides_is_judged_on_one_seed(script, tmp_path):
    line = "loss = 5 + 0.1 * min(loss, 12) + random.gauss(0, 0.7)"
    assert checked(script(line), tmp_path / "sound").baseline.verdict == "go"
    assert checked(script(line), tmp_path / "wrecked", lr=0.5).baseline.verdict == "no_go"


def test_another_loss_pattern_is_another_sweep(script, tmp_path):
    config = {"command": script(), "budget": {"trials": 3}, "confirm": False}
    search(None, tmp_path / "out", **config)
    with pytest.raises(ss.StabsearchError, match="loss_pattern has changed"):
        search(None, tmp_path / "out", loss_pattern=r"step (?P<loss>\d+)", **config)


@pytest.mark.slow
def test_early_stopping_is_no_failure_and_only_its_steps_count(script, tmp_path):
    line = "if step == 60 + 30 * (seed % 2): print('Early stopping'); break"
    result = checked(script(line), tmp_path)
    assert (result.baseline.verdict, result.baseline.failures) == ("go", 0)
    assert result.baseline.steps < 90 and "ends by itself" in result.warnings[0]


@pytest.mark.parametrize(
    ("names", "compete"),
    [("d_loss g_loss", True), ("loss_D loss_G", True), ("cls_loss box_loss", False)],
)
def test_only_a_gans_losses_compete(script, tmp_path, names, compete):
    one, other = names.split()
    command = Command(
        argv=tuple(script(f"print('step', step, '{one}', loss, '{other}', 1.0); continue"))
    )
    result = run_script_trial(command, tmp_path, spec_of(), lambda step: None)
    assert (len(result.losses), result.competing_losses) == (30, compete)
