import sys

import psutil
import pytest

from stabsearch.core.errors import StabsearchError
from stabsearch.logs.process import Job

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
    with Job([sys.executable, "-c", parent]) as job:
        child = int(first_line(job))
        job.stop(grace=0.3)
        assert is_gone(child) and is_gone(job.pid)


def test_no_shell_reads_the_arguments():
    with Job([sys.executable, "-c", "import sys; print(sys.argv[1])", "$HOME; *"]) as job:
        assert first_line(job) == b"$HOME; *\n"


def test_a_missing_program_is_named():
    with pytest.raises(StabsearchError, match="Cannot start 'python train"):
        Job(["python train.py"])
