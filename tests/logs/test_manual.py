"""The commands of docs/guard.md, for logs."""

import socket

from executors.support import shell
from manual import blocks

WATCH, PATTERN = blocks("guard.md", "sh")


def test_watch_stops_a_torchrun(tmp_path):
    (tmp_path / "train.py").write_text("import time; print('step 5 loss nan'); time.sleep(600)")
    with socket.create_server(("127.0.0.1", 0)) as free:
        loopback = {"PET_MASTER_PORT": str(free.getsockname()[1])}
    loopback |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}
    done = shell(WATCH, tmp_path, loopback)
    assert done.returncode == 86 and "broke at step 5" in done.stderr, done


def test_inspect_prints_what_is_shown(tmp_path):
    command, shown = blocks("guard.md", "console")[0].removeprefix("$ ").split("\n", 1)
    losses = enumerate([*[2.0] * 48, "nan"], 1)
    lines = [f"iter {10 * line}: loss {loss}, time 198.02ms\n" for line, loss in losses]
    (tmp_path / "train.log").write_text("".join(lines))
    assert shell(command, tmp_path).stdout.startswith(shown.removesuffix("...\n"))
    assert (tmp_path / "train.png").exists()


def test_inspect_takes_the_pattern(tmp_path):
    (tmp_path / "train.log").write_text("it 10 L=2.0\nit 20 L=nan\n")
    assert shell(PATTERN, tmp_path).stdout.startswith("Broken at step 20")
