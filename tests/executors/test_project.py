from dataclasses import replace
from pathlib import Path

from stabsearch.core.command import Command
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.ray import project as shipping


def test_code_and_small_files_travel_but_not_secrets_environments_or_sweeps(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "MAX_BYTES", 1000)
    home, node = tmp_path / "home", tmp_path / "node"
    sent = ["configs/a.yaml", "models/net.py", "models/vocabulary.txt", "library/layers.py"]
    spared = ["configs/.env", "configs/env/pyvenv.cfg", "configs/runs/a/study.log", "library/x.txt"]
    for name in [*sent, *spared, "models/huge.bin"]:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("#" * (2000 if "huge" in name else 10))
    setup = WorkerSetup(
        factory=f"{home}/configs/../models/net.py:build",
        device="cpu",
        base_dir=home / "configs",
        log_path=home / "log",
        directory=home,
        search_path=[str(home / "library")],
    )
    project = shipping.Project.of(setup)
    archive, left = project.pack()
    moved = project.unpacked(archive, node)
    root = moved.directory
    assert {path for path in node.rglob("*") if path.is_file()} == {root / name for name in sent}
    assert left == [home / "models/huge.bin"]
    assert moved.factory == f"{root}/models/net.py:build"
    assert list(map(Path, moved.search_path)) == [root / "library"]

    assert project.is_here()
    (home / "library/layers.py").write_text("an older checkout")
    assert not project.is_here()


def test_a_commands_scripts_travel_wherever_they_lie(tmp_path):
    home, node = tmp_path / "home", tmp_path / "node"
    sent = ["configs/a.yaml", "launch/go.sh", "code/train.py", "code/layers.py"]
    for name in sent:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("#")
    command = Command(argv=("sh", "../launch/go.sh", f"{home}/code/train.py", "/data", "{lr}"))
    setup = WorkerSetup(
        factory=command, device="cpu", base_dir=home / "configs", log_path=home / "log"
    )
    project = shipping.Project.of(replace(setup, directory=home, search_path=[]))
    moved = project.unpacked(project.pack()[0], node)
    root = moved.directory
    assert {path for path in node.rglob("*") if path.is_file()} == {root / name for name in sent}
    assert moved.factory.argv[1:4] == ("../launch/go.sh", f"{root}/code/train.py", "/data")
    (home / "launch/go.sh").write_text("an older checkout")
    assert not project.is_here()
