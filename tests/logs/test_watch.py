"""Only a broken job's processes are stopped."""

import signal
import subprocess
import sys

import psutil
import pytest

from experiments.faults.kills import wait_for

WATCH = [sys.executable, "-m", "stabsearch", "watch", "--"]
# It goes on only once the test says so, and prints as `cp -v` would.
COPY = "(until [ -e go ]; do sleep 0.05; done; echo copying; echo whole > copy) & echo $! > pid"


@pytest.fixture
def start(tmp_path):
    """Starts `watch` on a shell's command line."""
    with (tmp_path / "log").open("wb") as log:
        yield lambda line, watch=WATCH: subprocess.Popen(
            [*watch, "sh", "-c", line], stdout=log, stderr=log, cwd=tmp_path
        )
    (tmp_path / "go").touch()


def finishes_its_copy(folder):
    (folder / "go").touch()
    return wait_for(lambda: "copying" in (folder / "log").read_text(), seconds=20) and wait_for(
        (folder / "copy").exists, seconds=20
    )


@pytest.mark.parametrize("code", [0, 3])
def test_a_copy_outlives_a_job_that_is_not_broken(start, tmp_path, code):
    assert start(f"echo 'step 1 loss 1'; {COPY}; exit {code}").wait(120) == code
    assert finishes_its_copy(tmp_path) and "run on" in (tmp_path / "log").read_text()


def test_what_a_job_leaves_is_stopped_if_its_log_ends_broken(start, tmp_path):
    assert start(f"{COPY}; printf 'step 1 loss 1\nstep 2 loss nan'").wait(120) == 86
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_request_to_the_command_spares_its_copy(start, tmp_path):
    watch = start(f"trap 'exit 0' USR1; {COPY}; echo 'step 1 loss 1'; wait")
    assert wait_for(lambda: "loss 1" in (tmp_path / "log").read_text(), seconds=120)
    watch.send_signal(signal.SIGUSR1)
    assert watch.wait(120) == 0 and finishes_its_copy(tmp_path)


def test_a_job_can_print_while_it_saves_after_watch_is_killed(start, tmp_path):
    saving = "trap 'echo copying; touch copy; exit' TERM"
    watch = start(f"{saving}; echo 'step 1 loss 1'; sleep 600 & wait")
    assert wait_for(lambda: "loss 1" in (tmp_path / "log").read_text(), seconds=120)
    processes = psutil.Process(watch.pid).children(recursive=True)
    watch.kill()
    watch.wait()
    assert finishes_its_copy(tmp_path)
    assert wait_for(lambda: not any(map(is_running, processes)), seconds=60)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failure_to_read_the_log_does_not_end_the_job(start, tmp_path):
    failing = (
        "from stabsearch.logs.stream import LogStream; LogStream.feed = None\n"
        "from stabsearch.cli.main import main; main()"
    )
    line = "echo 'step 1 loss 1'; until grep -q guarded log; do sleep 0.05; done; echo end; exit 5"
    assert start(line, [sys.executable, "-c", failing, "watch", "--"]).wait(120) == 5
    assert (tmp_path / "log").read_text().endswith("end\n")
