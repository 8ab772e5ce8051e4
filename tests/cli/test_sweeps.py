import json
import subprocess
import sys

import pytest

SMALL = [
    "--set=budget.trials=10",
    "--set=trial_steps=30",
    "--set=job_steps=90",
    "--set=confirm.runs=2",
]


def stabsearch(*words, cwd):
    command = [sys.executable, "-m", "stabsearch", *map(str, words)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    assert stabsearch("init", cwd=folder).returncode == 0
    with (folder / "workload.py").open("a") as file:
        file.write('print("a chatty module")\n')
    return folder, stabsearch("run", "stabsearch.yaml", "--out=sweep", "--json", cwd=folder)


def test_the_starter_runs_and_json_is_all_that_is_printed(starter):
    folder, done = starter
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((folder / "sweep/report.json").read_text())
    assert "Searching: " in done.stderr
    assert "\r" not in done.stderr
    assert "a chatty module" in (folder / "sweep/workers.log").read_text()


@pytest.mark.slow
def test_plan_prints_the_price_that_the_sweep_began_with_and_stores_nothing(starter):
    folder, swept = starter
    before = set(folder.iterdir())
    table = stabsearch("plan", "stabsearch.yaml", cwd=folder).stdout
    line = "Price: about 2,800 steps, 14% of the job, in about "
    assert line in table and "Trials of" in table and set(folder.iterdir()) == before
    assert swept.stderr.index(line) < swept.stderr.index("Searching: ")
    assert json.loads(swept.stdout)["cost"]["share_of_job"] <= 0.14


@pytest.mark.slow
def test_a_high_price_says_how_to_cap_it(starter):
    words = ["plan", "workload.py:build", "--set=job_steps=20000", "--set=trial_steps=100"]
    assert "--set budget.share=0.1" in stabsearch(*words, cwd=starter[0]).stdout


def test_report_renders_the_same_files_again(starter):
    folder, _ = starter
    page = folder / "sweep/report.html"
    before = page.read_text()
    page.unlink()
    done = stabsearch("report", "sweep", cwd=folder)
    assert done.stdout.startswith("Launch with")
    assert page.read_text() == before


@pytest.mark.slow
def test_check_exits_by_its_verdict_and_its_diagnosis_can_be_replayed(starter):
    folder, _ = starter
    flags = ["--lr=300", "--out=checked", "--json", *SMALL[:-1], "--set=confirm=false"]
    done = stabsearch("check", "workload.py:build", *flags, cwd=folder)
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)["diagnoses"][0]
    again = stabsearch(*found["command"].split()[1:], "--json", cwd=folder)
    assert json.loads(again.stdout)["cause"] == found["cause"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.yaml"], "Cannot read absent.yaml"),
        (["run", "stabsearch.yaml", "--set", "bugdet.steps=3"], "Did you mean 'budget'?"),
        (["run", "workload.py:biuld", "--out", "typo"], "Did you mean 'build'?"),
        (["run", "stabsearch.yaml", "--out", "."], "holds something other than a sweep"),
        (["check", "workload.py:build"], "baseline.lr is missing"),
        (["report", "."], "is not a sweep's folder"),
        (["init"], "workload.py exists, and was left as it is"),
    ],
)
def test_bad_input_exits_2_with_a_short_message(starter, words, message):
    folder, _ = starter
    done = stabsearch(*words, cwd=folder)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (folder / "study.log").exists()


@pytest.mark.slow
def test_a_script_with_no_main_guard_sweeps_its_own_factory_once(tmp_path):
    source = """
import sys
import stabsearch as ss

def build(trial):
    import torch
    assert not {"ray", "fastapi"} & set(sys.modules)
    loss = lambda model, batch: (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    return ss.Workload(model=torch.nn.Linear(4, 1), data=torch.randn(64, 4), loss=loss)

result = ss.search(build, budget={"trials": 4}, trial_steps=20, confirm=False, workers=1)
print(len(result.trials), result.folder, bool({"torch", "ray", "fastapi"} & set(sys.modules)))
"""
    (tmp_path / "sweep.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "sweep.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "4 runs/build False\n", done.stderr


def test_workers_can_start_before_the_slow_imports():
    code = "import sys, stabsearch.api; print({'scipy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_help_imports_nothing_heavy():
    code = "import sys, stabsearch.cli.main; print({'torch', 'optuna', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
