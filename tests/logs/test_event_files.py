import json
import math
import subprocess
import sys

import pytest
from click.testing import CliRunner
from torch.utils.tensorboard import SummaryWriter

from stabsearch.cli.main import commands
from stabsearch.core.command import Command
from stabsearch.core.settings import Cell
from stabsearch.core.trial import TrialSpec
from stabsearch.runners.script.run_script import run_script_trial

# Prints nothing. It writes as torch's SummaryWriter does, without the time that torch takes.
SILENT = """
import math, sys, time
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter
writer = EventFileWriter(sys.argv[1])
for step in range(1, 31):
    loss = summary_pb2.Summary.Value(tag="Loss/train", simple_value=math.nan if step > 20 else 2)
    writer.add_event(event_pb2.Event(step=step, summary=summary_pb2.Summary(value=[loss])))
writer.close()
time.sleep(600)
"""


def write(folder, losses, tag="train/loss", first=1, **style):
    with SummaryWriter(folder) as writer:
        for step, loss in enumerate(losses, first):
            writer.add_scalar(tag, loss, step, **style)
            writer.add_scalar("lr", 0.1, step, **style)
            if step % 5 == 0:
                writer.add_scalar(f"{tag}_epoch", 50.0, step // 5)
                writer.add_text("sample", "loss: nan", step)


def inspect(path):
    return CliRunner().invoke(commands, ["inspect", str(path), "--json"])


@pytest.mark.parametrize("new_style", [False, True])
def test_a_file_or_a_resumed_runs_folder(tmp_path, new_style):
    write(tmp_path, [2.0] * 20, new_style=new_style)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-3])  # still being written
    found = json.loads(inspect(file).stdout)
    assert (found["healthy"], found["losses_read"], found["warnings"]) == (True, 20, [])
    file.rename(tmp_path / "events.out.tfevents.1")
    write(tmp_path, [2.0, math.nan], first=21, new_style=new_style)
    write(tmp_path / "validation", [9.0] * 3)
    assert json.loads(inspect(tmp_path).stdout)["first_bad_step"] == 22


@pytest.mark.parametrize("shift", range(0, 60, 6))
def test_a_damaged_file_is_not_healthy_for_what_came_before_the_damage(tmp_path, shift):
    write(tmp_path, [2.0] * 40 + [math.nan])
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2 + shift] ^= 0xFF
    file.write_bytes(data)
    done = inspect(file)
    assert done.exit_code == 2 and "is damaged at byte" in done.stderr


def test_what_is_ambiguous_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "none", [1.0], tag="score")
    assert "Its scalars are: lr, score" in inspect(tmp_path / "none").stderr
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    assert "pip install '.[tensorboard]'" in inspect(tmp_path / "none").stderr


def test_each_run_in_a_folder_is_judged(tmp_path):
    write(tmp_path / "base", [2.0] * 20)
    write(tmp_path / "dev", [9.0] * 6 + [math.nan])
    write(tmp_path / "keras" / "train", [2.0] * 20, tag="loss")
    write(tmp_path / "keras" / "validation", [50.0, 50.0, math.nan], tag="loss")
    found = json.loads(inspect(tmp_path).stdout)
    steps = {run["run"]: run["first_bad_step"] for run in found["runs"]}
    assert steps == {"base": None, "dev": 7, "keras": 3}
    assert found["first_bad_step"] == steps[found["run"]]


def test_watch_follows_every_run(tmp_path):
    def run(name, level):
        text = SILENT.replace("sys.argv[1]", f"'{name}'").replace("math.nan", level)
        return text.replace("time.sleep(600)", "")

    script = run("runs/a", "2") + run("runs/b", "math.nan")
    watch = [sys.executable, "-m", "stabsearch", "watch", "--tensorboard", "runs", "--"]
    done = subprocess.run([*watch, sys.executable, "-c", script], capture_output=True, cwd=tmp_path)
    assert done.returncode == 86 and b"broke at step 21 of run b" in done.stderr


def test_watch_follows_only_the_new_files(tmp_path):
    write(tmp_path, [math.nan])
    watch = [sys.executable, "-m", "stabsearch", "watch", "--tensorboard", tmp_path, "--"]
    done = subprocess.run([*watch, sys.executable, "-c", SILENT, tmp_path], capture_output=True)
    assert done.returncode == 86 and b"broke at step 21" in done.stderr


def test_a_script_that_prints_nothing_is_a_trial(tmp_path):
    (tmp_path / "train.py").write_text(SILENT)
    command = Command(argv=(sys.executable, "train.py", "{trial_dir}", "{lr}"))
    settings = Cell(warmup_steps=0, precision="fp32", batch_size=1).at(0.1)
    spec = TrialSpec(settings=settings, seed=0, steps=25, job_steps=99)
    result = run_script_trial(command, tmp_path, spec, id)
    assert (result.outcome, result.steps, len(result.losses)) == ("nonfinite", 21, 20)
