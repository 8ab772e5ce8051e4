"""From a command with no placeholder to the job that was tested."""

import math
from statistics import median

import pytest

FLAGS = "--steps 500 --evaluate 100 --lr 1e-4 --out job"


def test_a_sweep_needs_no_flag_and_its_launch_is_the_job_that_it_tested(scripts):
    report = scripts.sweep("run", "swept", FLAGS)
    best = report["recommended"]
    assert report["job_steps"] == 500 and report["forecast"]["judged_by"] == "held_out"
    assert report["baseline"]["settings"]["lr"] == 1e-4
    assert best["lr_scale"] == pytest.approx(best["lr"] / 1e-4) and best["lr_scale"] > 4
    assert f"by {best['lr_scale']:.3g}" in report["launch"]
    assert not (scripts.folder / "job-0.json").exists()
    shown = scripts.stabsearch("report", "swept").stdout
    assert shown.splitlines()[-1] == "Next: stabsearch launch swept"
    assert scripts.sweep("run", "swept", FLAGS)["cost"]["trials"] == report["cost"]["trials"]

    done = scripts.stabsearch("launch", "swept")
    assert done.returncode == 0 and "step 500 val loss" in done.stdout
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


def test_after_a_check_that_is_no_go_the_first_fix_is_launched(scripts):
    report = scripts.sweep("check", "checked", "--steps 400 --optimizer sgd --lr 50 --out fixed")
    assert report["baseline"]["verdict"] == "no_go" and report["baseline"]["fixes"]
    assert scripts.stabsearch("launch", "checked").returncode == 0
    losses = scripts.saved("fixed")["losses"]
    assert median(losses[-20:]) < losses[0] / 2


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


def test_every_rank_is_rewound(scripts, torchrun):
    done = watched(scripts, "--steps 150 --fault batch --at 90 --out ranks", launcher=torchrun)
    assert done.returncode == 0 and "rewound from step 90" in done.stderr
    assert all(math.isfinite(scripts.saved("ranks", rank)["losses"][-1]) for rank in (0, 1))


def test_a_job_that_cannot_be_saved_exits_with_86(scripts):
    done = watched(scripts, "--fault log")
    assert done.returncode == 86 and "Training broke at step" in done.stderr


def test_the_jobs_own_exit_code_passes_through(scripts):
    assert watched(scripts, "--fault raise").returncode == 1


def test_a_job_that_is_out_of_reach_runs_on_and_is_said_to(scripts):
    done = watched(scripts, "--steps 50 --optimizer by_hand")
    assert done.returncode == 0 and "cannot be rewound" in done.stderr
