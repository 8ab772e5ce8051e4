import signal
import sys

import psutil
import pytest

from experiments.faults.kills import wait_for
from stabsearch.core.errors import StabsearchError
from stabsearch.processes.job import Job

STUBBORN = (
    "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    "print(os.getpid()); time.sleep(600)"
)


def first_line(job):
    text = b""
    while b"\n" not in text:
        text += b"".join(chunk for _, chunk in job.read())
    return text


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("own_session", [False, True])
def test_a_child_that_ignores_sigterm_is_killed_after_its_parent(own_session):
    parent = (
        "import subprocess, sys; "
        f"subprocess.run([sys.executable, '-c', {STUBBORN!r}], start_new_session={own_session})"
    )
    with Job([sys.executable, "-c", parent], grace=0.3) as job:
        child = int(first_line(job))
    assert is_gone(child) and is_gone(job.pid)


def test_the_exit_code_comes_though_sigchld_was_inherited_as_ignored():
    usual = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with Job(["sh", "-c", "exit 7"]) as job:
            assert job.wait(60) == 7
    finally:
        signal.signal(signal.SIGCHLD, usual)


def test_no_shell_reads_the_arguments():
    with Job([sys.executable, "-c", "import sys; print(sys.argv[1])", "$HOME; *"]) as job:
        assert first_line(job) == b"$HOME; *\n"


def test_a_missing_program_is_named():
    with pytest.raises(StabsearchError, match="Cannot start 'python train"):
        Job(["python train.py"])


def test_a_daemon_that_outlives_the_command_is_ended_and_the_exit_code_kept():
    parent = (
        "import subprocess, sys; "
        "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); sys.exit(7)"
    )
    with Job([sys.executable, "-c", parent]) as job:
        daemon = int(first_line(job))
        while job.read() is not None:
            pass
        assert job.exit_code == 7 and is_gone(daemon)


@pytest.mark.parametrize("killed", [[0], [1], [0, 1]], ids=["inner", "outer", "both"])
def test_the_command_does_not_outlive_its_reapers(killed):
    with Job([sys.executable, "-c", STUBBORN], grace=0.1) as job:
        command = psutil.Process(int(first_line(job)))
        reapers = [command.parents()[index] for index in killed]
        for reaper in reapers:
            reaper.suspend()
        for reaper in reapers:
            reaper.kill()
        assert job.wait(60) == -signal.SIGKILL
    assert wait_for(lambda: is_gone(command.pid), seconds=60)


def test_a_signal_to_every_process_of_a_job_is_left_to_the_command():
    script = (
        "import signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)); "
        "print('ready'); time.sleep(600)"
    )
    with Job([sys.executable, "-c", script], grace=0) as job:
        first_line(job)
        for reaper in psutil.Process(job.pid).parents()[:2]:
            reaper.terminate()
        assert job.wait(0.3) is None
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 42
