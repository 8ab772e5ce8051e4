"""From a command with no placeholder to the job that was tested."""

import json
import math
from statistics import median

import pytest
import torch

import stabsearch as ss
from stabsearch.core.attachment import Steering
from stabsearch.instrument import patches
from stabsearch.instrument.tap import Tap

FLAGS = "--steps 500 --evaluate 100 --lr 1e-4 --out job"


@pytest.mark.slow
def test_a_sweep_needs_no_flag_and_its_launch_is_the_job_that_it_tested(scripts):
    report = scripts.sweep("run", "swept", FLAGS)
    best = report["recommended"]
    assert report["job_steps"] == 500 and report["forecast"]["judged_by"] == "held_out"
    assert report["baseline"]["settings"]["lr"] == 1e-4
    assert best["lr_scale"] == pytest.approx(best["lr"] / 1e-4) and best["lr_scale"] > 4
    assert f"by {best['lr_scale']:.3g}" in report["launch"]
    assert not (scripts.folder / "job-0.json").exists()
    shown = scripts.stabsearch("report", "swept").stdout
    assert shown.splitlines()[-1].split() == ["Next", "stabsearch", "launch", "swept"]
    assert scripts.sweep("run", "swept", FLAGS)["cost"]["trials"] == report["cost"]["trials"]

    done = scripts.stabsearch("launch", "swept")
    assert done.returncode == 0 and "step 500 val loss" in done.stdout
    assert "the script's log shows its own" in done.stderr
    assert ss.load(scripts.folder / "swept").trials.batch_size.isna().all()
    launched = scripts.saved("job")
    edit = f"--schedule ramp --warmup {max(1, best['warmup_steps'])} --lr {best['lr']}"
    edited = scripts.alone(f"--steps 50 {edit}")
    assert launched["losses"][:50] == pytest.approx(edited["losses"], 1e-4)
    assert launched["held_out"]["500"] < scripts.alone(FLAGS)["held_out"]["500"]

    script = scripts.folder / "train.py"
    source = script.read_text()
    script.write_text(source.replace("nn.Linear(32, 8)", "nn.Linear(32, 9)"))
    refused = scripts.stabsearch("launch", "swept")
    script.write_text(source)
    assert refused.returncode == 2 and "not the job that was tested" in refused.stderr


@pytest.mark.slow
def test_after_a_check_that_is_no_go_the_first_fix_is_launched(scripts):
    report = scripts.sweep("check", "checked", "--steps 400 --optimizer sgd --lr 50 --out fixed")
    assert report["baseline"]["verdict"] == "no_go" and report["baseline"]["fixes"]
    assert scripts.stabsearch("launch", "checked").returncode == 0
    losses = scripts.saved("fixed")["losses"]
    assert median(losses[-20:]) < losses[0] / 2


@pytest.mark.slow
def test_a_launch_finds_its_python_spares_an_old_output_and_outlasts_a_saliency_map(
    scripts, monkeypatch
):
    monkeypatch.setenv("PATH", str(scripts.folder))
    flags = "--steps 300 --fault saliency --out {trial_dir}/job"
    assert scripts.sweep("run", "spared", flags, launcher=["python"])["recommended"]
    (scripts.folder / "output").mkdir()
    (scripts.folder / "output/job-0.json").write_text("mine")
    done = scripts.stabsearch("launch", "spared")
    assert done.returncode == 0, done.stderr
    assert (scripts.folder / "output/job-0.json").read_text() == "mine"
    assert len(scripts.saved("output-2/job")["losses"]) == 300


@pytest.mark.slow
def test_a_later_stage_at_a_far_higher_rate_gets_no_go_ahead(scripts):
    flags = "--steps 900 --optimizer sgd --lr 0.03 --fault stage --at 850"
    report = scripts.sweep("check", "staged", flags)
    assert report["baseline"]["verdict"] != "go"
    assert "step 850" in json.dumps(report)


def test_the_guard_can_lower_the_rate_of_a_warmup_that_was_replaced():
    steering = Steering(warmup_steps=200, own_warmup_steps=100, peaks=[[0.1]])
    patches.activate(Tap(steering))
    try:
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1 / 100)
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.1 / 400))
        weight.backward()
        optimizer.step()
    finally:
        patches.activate(None)
    assert weight.item() == pytest.approx(-0.1 / 200 / 4)


def watched(scripts, flags, **how):
    return scripts.stabsearch("watch", "--rewind", "--", *scripts.command(flags, **how))


@pytest.mark.parametrize("flags", ["--schedule lambda --warmup 10", "--optimizer closure"])
def test_a_job_is_rewound_past_a_bad_batch_with_no_edit(scripts, flags):
    flags += " --steps 200 --fault batch --at 90"
    assert math.isnan(scripts.alone(flags)["losses"][-1])
    done = watched(scripts, f"{flags} --out rewound")
    assert done.returncode == 0 and "rewound from step 90" in done.stderr
    losses = scripts.saved("rewound")["losses"]
    assert losses[:89] == scripts.saved("alone")["losses"][:89] and losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_every_rank_is_rewound(scripts, torchrun):
    done = watched(scripts, "--steps 150 --fault batch --at 90 --out ranks", launcher=torchrun)
    assert done.returncode == 0 and "rewound from step 90" in done.stderr
    assert all(math.isfinite(scripts.saved("ranks", rank)["losses"][-1]) for rank in (0, 1))


@pytest.mark.slow
def test_a_job_that_cannot_be_saved_exits_with_86(scripts):
    done = watched(scripts, "--fault log")
    assert done.returncode == 86 and "Training broke at step" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("steps", [60, 10**9])
def test_a_job_that_skips_its_nan_losses_for_good_exits_with_86(scripts, steps):
    done = watched(scripts, f"--steps {steps} --fault skipped --at 50")
    assert done.returncode == 86 and "were NaN or Inf" in done.stderr


@pytest.mark.slow
def test_the_jobs_own_exit_code_passes_through(scripts):
    assert watched(scripts, "--fault raise").returncode == 1


@pytest.mark.slow
def test_a_job_that_is_out_of_reach_runs_on_and_is_said_to(scripts):
    done = watched(scripts, "--steps 50 --optimizer by_hand")
    assert done.returncode == 0 and "cannot be rewound" in done.stderr
