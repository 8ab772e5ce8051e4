"""An attached run trains exactly as the script does, or as the script would after an edit."""

import pytest

from stabsearch.core.trial import Outcome

STEPS = 40


@pytest.mark.parametrize(
    "flags",
    [
        "--schedule lambda --warmup 10 --clip 0.5",
        "--optimizer muon --accumulate 2",
        "--optimizer closure --precision bf16",
        "--optimizer sgd --precision fp16 --clip 1",
    ],
)
def test_at_a_factor_of_one_the_losses_are_the_scripts_own(scripts, flags):
    flags += " --steps 60"
    own = scripts.alone(flags)["losses"]
    result = scripts.trial(flags, STEPS)
    assert result.outcome is Outcome.STABLE and result.steps == STEPS
    assert result.losses == own[:STEPS]
    assert result.points("grad_norm")[-1][0] == STEPS and result.input_gain is not None


@pytest.mark.slow
def test_a_forked_run_gives_the_losses_of_one_that_imports_for_itself(scripts):
    own = scripts.look("").survey
    forked = scripts.trial("", STEPS, own=own, seed=5)
    fresh = scripts.trial("", STEPS, own=own, seed=5, how={"forks": False})
    assert forked.libraries is None and fresh.libraries.imports[0][0] == "torch"
    assert forked.losses == fresh.losses
    assert forked.losses[0] != scripts.trial("", STEPS, own=own, seed=6).losses[0]


@pytest.mark.parametrize(
    ("flags", "change", "edited"),
    [
        ("--schedule hand --warmup 10", {"lr": 0.012}, "--schedule hand --warmup 10 --lr 0.012"),
        ("--optimizer muon", {"lr": 0.012}, "--optimizer muon --lr 0.012"),
        ("", {"warmup_steps": 20}, "--schedule ramp --warmup 20"),
        ("--schedule ramp --warmup 10", {"warmup_steps": 30}, "--schedule ramp --warmup 30"),
        ("--schedule ramp --warmup 30", {"warmup_steps": 10}, "--schedule ramp --warmup 10"),
        ("--optimizer sgd", {"max_grad_norm": 0.1}, "--optimizer sgd --clip 0.1"),
        ("--optimizer sgd --clip 0.01", {"max_grad_norm": 0.2}, "--optimizer sgd --clip 0.2"),
        ("--precision fp16", {"precision": "fp32"}, ""),
    ],
)
def test_a_change_from_inside_matches_the_edited_script(scripts, flags, change, edited):
    steered = scripts.trial(f"{flags} --steps 60", STEPS, change=change).losses
    assert steered == pytest.approx(scripts.alone(f"{edited} --steps 60")["losses"][:STEPS], 1e-5)
    assert steered != pytest.approx(scripts.trial(f"{flags} --steps 60", STEPS).losses, 1e-5)


def test_an_option_of_the_optimizer_is_set(scripts):
    own = scripts.look("").survey
    decayed = scripts.trial("", STEPS, own=own, change={"optimizer.weight_decay": 50.0})
    assert decayed.losses[-1] > scripts.trial("", STEPS, own=own).losses[-1] + 0.1


@pytest.mark.slow
def test_the_held_out_loss_is_that_of_the_runs_last_step(scripts):
    """The script evaluates only at step 100, and its weights are held still until then."""
    at_each_step = scripts.alone("--steps 100 --evaluate 1")["held_out"]
    result = scripts.trial("--steps 300 --evaluate 100", STEPS, validation=(4, 32))
    assert result.held_out_loss == pytest.approx(at_each_step[str(STEPS)], abs=1e-6)
    assert result.held_out_loss > at_each_step["100"] + 0.1


@pytest.mark.slow
def test_under_torchrun_the_loss_is_the_mean_of_the_ranks(scripts, torchrun):
    first = scripts.alone("--steps 60", launcher=torchrun)["losses"]
    second = scripts.saved("alone", rank=1)["losses"]
    result = scripts.trial("--steps 60", STEPS, how={"launcher": torchrun})
    assert result.losses == [(a + b) / 2 for a, b in zip(first, second, strict=True)][:STEPS]
    assert first != second


@pytest.mark.slow
def test_a_nan_on_one_rank_ends_the_trial_and_names_the_rank(scripts, torchrun):
    result = scripts.trial("--fault batch --at 20", STEPS, how={"launcher": torchrun})
    assert (result.outcome, result.steps, result.phase) == (Outcome.NONFINITE, 20, "loss")


def test_an_error_in_the_script_is_a_crash_at_its_line(scripts):
    own = scripts.look("").survey
    result = scripts.trial("--fault raise --at 9", STEPS, own=own)
    assert (
        result.crashed and result.steps == 9 and result.message == "ValueError: the planted error"
    )
    assert result.where.startswith("train.py:")


def test_a_trial_leaves_no_file(scripts):
    before = sorted(scripts.folder.iterdir())
    result = scripts.trial("--steps 30 --out left", STEPS, own=scripts.look("").survey)
    assert result.ended_early and result.steps == 30
    assert sorted(scripts.folder.iterdir()) == before
