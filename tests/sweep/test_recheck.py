"""A folder never answers for code, settings or data that have changed."""

import sys

import inline
import pytest
import torch
from inline import check, faults

import stabsearch as ss

SCRIPT = """
import json, os, random, sys
from layers import curvature
lr, x = float(sys.argv[1]), 1.0
open("train.log", "w").close()
random.seed(None if os.environ.get("UNSEEDED") else sys.argv[2])
gain = json.load(open("gain.json")) * float(os.environ.get("GAIN", 1))
for step in range(1, 10**9):
    error = x - random.gauss(0, 0.1)
    clip = float(os.environ.get("CLIP", "inf"))
    x -= max(-clip, min(clip, lr * 2 * gain * curvature(step) * error))
    x += step > float(os.environ.get("LATE", "inf"))
    print(f"step {step} loss {gain * curvature(step) * error * error:.6g}")
"""
LAYERS = "def curvature(step):\n    return 4\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"train.py": SCRIPT, "layers.py": LAYERS, "gain.json": "1"}.items():
        (tmp_path / name).write_text(text)

    def verdict(**config):
        command = [sys.executable, "-B", "train.py", "{lr}", "{seed}"]
        return check(None, "out", command=command, baseline={"lr": 0.02}, **config).baseline.verdict

    return verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [("layers.py", LAYERS.replace("4", "4 if step < 100 else 400")), ("gain.json", "100")],
)
def test_a_changed_module_or_file_of_a_script_is_named(script, tmp_path, name, text):
    assert script() == "go"
    (tmp_path / "layers.py").write_text(f"# A comment changes nothing.\n{LAYERS}")
    assert script() == "go"
    (tmp_path / name).write_text(text)
    with pytest.raises(ss.StabsearchError, match=rf"has changed \({name}\)"):
        script()


@pytest.mark.slow
@pytest.mark.parametrize("unseeded", ["", "yes"])
@pytest.mark.usefixtures("unfixed")
def test_a_setting_in_the_environment_shows_in_the_curve(script, monkeypatch, unseeded):
    monkeypatch.setenv("UNSEEDED", unseeded)
    script()
    monkeypatch.setenv("GAIN", "100")
    with pytest.raises(ss.StabsearchError, match="now gives other losses"):
        script()
    assert script(allow_changed=True) == "no_go"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("CLIP", "0.7"), ("LATE", "100")])
def test_so_does_one_that_acts_only_at_high_rates_or_late(script, monkeypatch, name, value):
    assert script() == "go"
    monkeypatch.setenv(name, value)
    with pytest.raises(ss.StabsearchError, match="now gives other losses"):
        script()


@pytest.mark.slow
def test_a_file_that_a_shell_sources_counts_and_a_log_does_not(script, tmp_path):
    (tmp_path / "run.sh").write_text(f'. ./settings.sh\nexec {sys.executable} -B train.py "$@"')
    (tmp_path / "settings.sh").write_text("export LATE=1000")
    (tmp_path / "train.log").write_text("the real job's")
    config = {"command": ["sh", "run.sh", "{lr}", "{seed}"], "baseline": {"lr": 0.02}}
    first = check(None, "out", **config)
    (tmp_path / "train.log").write_text("the real job's, and more")
    assert check(None, "out", **config).baseline == first.baseline
    (tmp_path / "settings.sh").write_text("export LATE=500")
    with pytest.raises(ss.StabsearchError, match=r"has changed \(settings\.sh\)"):
        check(None, "out", **config)


@pytest.mark.slow
def test_a_file_that_a_job_polls_is_judged_by_what_it_does(script, tmp_path):
    polling = SCRIPT.replace('json.load(open("gain.json"))', 'len(open("pause").read()) ** 4')
    (tmp_path / "train.py").write_text(polling)
    for word in "01":
        (tmp_path / "pause").write_text(word)
        assert script() == "go"
    (tmp_path / "pause").write_text("100")
    with pytest.raises(ss.StabsearchError, match="now gives other losses"):
        script()


@pytest.mark.slow
def test_a_large_file_is_known_by_its_contents(script, tmp_path):
    data = tmp_path / "gain.json"
    data.write_text("1" + " " * 9_000_000)
    assert script() == "go"
    data.touch()
    assert script() == "go"
    data.write_text(" " * 9_000_000 + "1")
    with pytest.raises(ss.StabsearchError, match=r"has changed \(gain\.json\)"):
        script()


@pytest.mark.slow
def test_a_module_that_is_edited_during_the_sweep_stops_it(script, tmp_path, monkeypatch):
    submit = inline.InlineExecutor.submit

    def editing(executor, ticket, spec):
        if spec.kind == "confirm":
            (tmp_path / "layers.py").write_text(LAYERS.replace("4", "4.5"))
        submit(executor, ticket, spec)

    with monkeypatch.context() as patch:
        patch.setattr(inline.InlineExecutor, "submit", editing)
        with pytest.raises(ss.StabsearchError, match=r"layers\.py changed while the sweep ran"):
            script()
    (tmp_path / "layers.py").write_text(LAYERS)
    assert script() == "go"


def regression(inputs):
    def build(trial):
        model = torch.nn.Linear(8, 1)
        return faults.workload(
            model,
            inputs,
            inputs.sum(1, keepdim=True),
            loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
            optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
        )

    return build


def test_rescaled_data_in_memory_is_refused_and_the_first_data_still_answers(tmp_path):
    inputs = faults.points()[0]
    assert check(regression(inputs), tmp_path, baseline={"lr": 0.05}).baseline.verdict == "go"
    with pytest.raises(ss.StabsearchError, match="now gives other losses"):
        check(regression(30 * inputs), tmp_path, baseline={"lr": 0.05})
    assert check(regression(inputs), tmp_path, baseline={"lr": 0.05}).baseline.verdict == "go"


def test_a_new_bad_sample_that_no_short_run_meets_is_found(tmp_path):
    inputs = faults.points(20_000)[0]
    config = {"baseline": {"lr": 0.05, "batch_size": 4}, "trial_steps": 20, "job_steps": 40}
    assert check(regression(inputs), tmp_path, **config).baseline.verdict == "go"
    inputs[12_345] = torch.nan
    again = check(regression(inputs), tmp_path, **config)
    assert (again.baseline.verdict, again.diagnoses[0].samples) == ("no_go", [12_345])
    assert not (tmp_path / "recommended.yaml").exists()


def test_a_run_that_its_seed_does_not_fix_still_resumes(tmp_path):
    def build(trial):
        with (tmp_path / "calls").open("a") as calls:
            torch.manual_seed(calls.tell())
            calls.write(".")
        return faults.healthy(trial)

    first = check(build, tmp_path / "out", baseline={"lr": 0.01})
    assert check(build, tmp_path / "out", baseline={"lr": 0.01}).cost.trials == first.cost.trials
