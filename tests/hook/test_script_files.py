"""A script's trial sees its own writes, and leaves the user's files as they were."""

import ctypes
import json
import os
import subprocess
import sys

import pytest
from compat.stored import contents
from inline import search, spec_of

import stabsearch as ss
from stabsearch.core.command import Command
from stabsearch.hook import confine
from stabsearch.processes.isolation import Protection, confined, isolated_environment
from stabsearch.runners.script.run_script import run_script_trial

pytestmark = pytest.mark.skipif(not confine.landlock_version(), reason="needs Landlock")

LOSSES = "\nfor step in range(1, 40):\n    print(f'step {step} loss {1 / step}')\n"
# What scripts do to a folder of results. Each line of output is something that the script saw.
HOUSEKEEPING = """
import glob, logging, os, pickle, shutil, sqlite3, sys, tempfile
from pathlib import Path
out = Path(sys.argv[1])
def see(*values): print(json.dumps(values, default=str))
def attempt(action, *given):
    try: action(*given)
    except OSError as error: see(type(error).__name__)
    else: see("done")
import json
logging.basicConfig(filename=out / "train.log", level="INFO"); logging.info("more")
(out / "best.pt").write_text("a trial's")
(out / "checkpoint-30/deep").mkdir(parents=True)
(out / "checkpoint-30/deep/state").write_text("30")
shutil.rmtree(out / "checkpoint-10")
os.rename(out / "checkpoint-20", out / "previous")
os.mkdir(out / "checkpoint-10")
with tempfile.NamedTemporaryFile("w", dir=out, delete=False) as draft: draft.write("last")
os.replace(draft.name, out / "last.pt")
with tempfile.NamedTemporaryFile("w", delete=False) as draft: draft.write("moved")
os.replace(draft.name, out / "moved")
shutil.copy2(out / "previous/state", out / "copy")
shutil.copytree(out / "previous", out / "backup")
os.remove(out / "latest"); os.symlink("checkpoint-30", out / "latest")
os.symlink(out / "checkpoint-30", out / "newest"); os.symlink("previous", out / "relative")
see((out / "newest/deep/state").read_text(), (out / "latest/deep/state").read_text())
see(os.listdir(out / "relative"), shutil.disk_usage(out / "checkpoint-30").total > 0)
with open("/dev/stderr", "w") as stream: stream.write("a device")
with open(out / "notes", "r+") as notes: notes.write("N")
os.chmod(out / "notes", 0o600); os.truncate(out / "notes", 3)
with sqlite3.connect(out / "runs.db") as database: database.execute("create table t (x)")
attempt(open, out / "notes", "x"); attempt(open, out / "missing/file", "w")
attempt(os.mkdir, out / "previous"); attempt(os.rmdir, out / "previous")
attempt(os.remove, out / "checkpoint-20/state"); attempt(os.remove, out / "previous")
see(sorted(os.listdir(out)), os.listdir(out / "checkpoint-10"), (out / "checkpoint-20").exists())
see(sorted(map(os.path.basename, glob.glob(f"{out}/checkpoint-*"))), os.readlink(out / "latest"))
see(sorted((path.name, path.stat().st_size) for path in out.rglob("*") if path.is_file()))
os.chdir(out / "checkpoint-30/deep")
see(Path("state").read_text(), Path("../../untouched").read_text(), Path("../../notes").read_text())
see(Path("../../train.log").read_text(), pickle.loads(pickle.dumps(open)) is open)
"""
SAVING = """
import sys, numpy, pandas, torch
from safetensors.torch import load_file, save_file
out, weights = sys.argv[1], {"w": torch.arange(4.0)}
torch.save(weights, f"{out}/best.pt")
save_file(weights, f"{out}/model.safetensors")
table = pandas.DataFrame({"loss": [1.0]})
table.to_parquet(f"{out}/notes")
assert pandas.read_parquet(f"{out}/notes").equals(table)
numpy.save(f"{out}/scores.npy", numpy.ones(3))
torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), f"{out}/traced")
assert torch.load(f"{out}/best.pt", mmap=True)["w"][3] == 3
assert load_file(f"{out}/model.safetensors")["w"][3] == 3
assert numpy.load(f"{out}/scores.npy").sum() == 3 and torch.jit.load(f"{out}/traced")
"""
RESUMING = """
import os, random, sys
lr, x = float(sys.argv[1]), 1.0
if os.path.exists("last.ckpt"):
    x = float(open("last.ckpt").read())
random.seed(sys.argv[2])
for step in range(1, 10**9):
    error = x - random.gauss(0, 0.01)
    x -= lr * 8 * error
    print(f"step {step} loss {4 * error * error:.6g}")
    for name in ("last.ckpt", "best.pt"):
        with open(name, "w") as file:
            file.write(str(x))
"""


def results_in(folder):
    for step in (10, 20):
        (folder / f"checkpoint-{step}").mkdir(parents=True)
        (folder / f"checkpoint-{step}/state").write_text(str(step))
    for name in ("best.pt", "last.pt", "train.log", "notes", "untouched", "model.safetensors"):
        (folder / name).write_text(f"the user's {name}")
    (folder / "latest").symlink_to("checkpoint-20")
    return folder


def tree(folder):
    return contents(folder), sorted((p, p.lstat().st_mode) for p in folder.rglob("*"))


def isolated(argv, tmp_path, **popen):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    words, added = confined(argv), isolated_environment(scratch, tmp_path / "project", Protection())
    environment = os.environ | added
    return subprocess.run(
        words, cwd=tmp_path / "project", env=environment, capture_output=True, text=True, **popen
    )


def forbid_mounts():
    """As in a container. Landlock, once on, refuses every mount."""
    libc = ctypes.CDLL(None)
    rules = libc.syscall(444, (1 << 11).to_bytes(8, sys.byteorder), ctypes.c_size_t(8), 0)
    libc.prctl(38, 1, 0, 0, 0)
    libc.syscall(446, rules, 0)
    os.close(rules)


def can_mount(tmp_path):
    probe = ["sh", "-c", "echo > probe"]
    (tmp_path / "probing/project").mkdir(parents=True)
    return isolated(probe, tmp_path / "probing").returncode == 0


@pytest.mark.parametrize("place", ["project/out", "elsewhere", "project/link"])
@pytest.mark.parametrize("container", [None, forbid_mounts])
def test_a_trial_sees_what_the_script_would_see_by_itself(tmp_path, place, container):
    argv = [sys.executable, "-c", HOUSEKEEPING]
    alone = subprocess.check_output([*argv, results_in(tmp_path / "alone")], text=True)
    (tmp_path / "project").mkdir()
    real = results_in(tmp_path / place.replace("project/link", "linked"))
    (tmp_path / "project/link").symlink_to(real)
    before = tree(real)
    done = isolated([*argv, str(tmp_path / place)], tmp_path, preexec_fn=container)
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == list(
        map(json.loads, alone.splitlines())
    )
    assert tree(real) == before


@pytest.mark.slow
def test_what_libraries_write_from_native_code_is_redirected_too(tmp_path):
    (tmp_path / "project").mkdir()
    before = tree(results_in(tmp_path / "elsewhere"))
    done = isolated([sys.executable, "-c", SAVING, str(tmp_path / "elsewhere")], tmp_path)
    assert done.returncode == 0, done.stderr
    assert tree(tmp_path / "elsewhere") == before


def test_a_shell_may_write_in_the_project_where_mounts_are_allowed(tmp_path):
    if not can_mount(tmp_path):
        pytest.skip("this machine allows no mounts")
    before = tree(results_in(tmp_path / "project"))
    line = "mkdir -p new && cp notes new/copy && rm -r checkpoint-10 && cat new/copy | tee best.pt"
    assert isolated(["sh", "-c", line], tmp_path).stdout == "the user's notes"
    assert tree(tmp_path / "project") == before


def test_a_write_that_cannot_be_redirected_is_refused_until_its_folder_is_writable(tmp_path):
    (tmp_path / "project").mkdir()
    real = results_in(tmp_path / "elsewhere")
    before = tree(real)
    source = f"import subprocess; subprocess.check_call('date > {real}/best.pt', shell=True)"
    command = Command(argv=(sys.executable, "-c", source + LOSSES))
    with pytest.raises(ss.StabsearchError, match=r"(?s)best\.pt.*trial_dir.*`writable`"):
        run_script_trial(command, tmp_path / "project", spec_of(), print)
    assert tree(real) == before
    allowed = Protection(writable=(real,))
    result = run_script_trial(command, tmp_path / "project", spec_of(), print, allowed)
    assert result.outcome == "stable" and tree(real) != before


def test_a_writable_folder_in_the_project_keeps_a_download(tmp_path):
    (tmp_path / "data").mkdir()
    source = "open('data/set', 'w').write('x'); open('other', 'w').write('x')" + LOSSES
    command = Command(argv=(sys.executable, "-c", source))
    run_script_trial(command, tmp_path, spec_of(), print, Protection(writable=(tmp_path / "data",)))
    assert contents(tmp_path) == {"data/set": b"x"}


def test_no_trial_resumes_from_another_and_the_users_checkpoint_is_kept(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text(RESUMING)
    (project / "best.pt").write_text("the user's")
    before = contents(project)
    monkeypatch.chdir(project)
    command = [sys.executable, "train.py", "{lr}", "{seed}", "{trial_dir}"]
    result = search(None, tmp_path / "out", command=command, budget={"trials": 8})
    assert result.status == "recommended"
    assert result.trials.first_loss.between(3.5, 4.5).all()
    assert contents(project) == before


def test_a_kernel_that_cannot_protect_the_files_is_refused_before_the_script_runs(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(confine, "landlock_version", lambda: 0)
    command = [sys.executable, "-c", "import sys; sys.exit('It ran.')", "{lr}"]
    with pytest.raises(ss.StabsearchError, match=r"Landlock.*allow_unprotected=true"):
        search(None, tmp_path / "out", command=command)
    with pytest.raises(ss.StabsearchError, match=r"It ran\."):
        search(None, tmp_path / "out", command=command, allow_unprotected=True)


def test_a_trial_does_not_push_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = LOSSES.replace("40", "9") + "from huggingface_hub import upload_file\n"
    source += "upload_file(path_or_fileobj=b'', path_in_repo='model', repo_id='me/model')"
    with pytest.raises(ss.StabsearchError, match="may not push to the Hugging Face Hub"):
        run_script_trial(Command(argv=(sys.executable, "-c", source)), tmp_path, spec_of(), print)


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"))
    assert isolated([sys.executable, "-c", "pass"], tmp_path).stdout == "theirs\n"
