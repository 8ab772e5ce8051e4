"""What every executor must do."""

import ipaddress
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import cloudpickle
import psutil
import pytest
import torch
from executors.support import collect_until, gone, misbehaving_factory, notes, run, spec

from experiments.faults.kills import marked, wait_for
from stabsearch.config.schema import Config
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome
from stabsearch.executors.base import WorkerSetup
from stabsearch.executors.choose import open_executor
from stabsearch.runners.factory.loop import run_trial

STALL_SECONDS = 6


@pytest.fixture(scope="module", params=["local", "ray"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tmp_path_factory):
    return tmp_path_factory.mktemp(kind)


def opened(kind, folder, factory, workers):
    setup = WorkerSetup(
        factory=factory,
        device="cpu",
        base_dir=folder,
        log_path=folder / "workers.log",
        stall_seconds=STALL_SECONDS,
    )
    return closing(open_executor(Config(executor=kind, workers=workers), setup))


@pytest.fixture(scope="module")
def executor(kind, folder):
    before = set(psutil.Process().children(recursive=True))
    with opened(kind, folder, cloudpickle.dumps(misbehaving_factory(folder)), 2) as executor:
        while len(notes(folder, "loads")) < 2:  # until both workers are warm
            run(executor, *[spec()] * executor.slots)
        yield executor
        started = set(psutil.Process().children(recursive=True)) - before
    assert started
    assert not [process for process in started if process.is_running()]


@pytest.mark.slow
def test_a_notebooks_factory_gives_the_curve_that_it_gives_here(executor, tmp_path):
    here = run_trial(misbehaving_factory(tmp_path), spec(seed=3), torch.device("cpu"))
    for result in run(executor, spec(seed=3), spec(seed=3)):
        assert (result.outcome, result.steps, result.device) == (Outcome.STABLE, 20, "cpu")
        assert result.losses == pytest.approx(here.losses, rel=1e-4)


def test_each_worker_loads_once(executor, folder):
    for seed in range(5):
        run(executor, spec(seed=seed), spec(seed=seed))
    loaders = [each["pid"] for each in notes(folder, "loads")]
    assert sorted(loaders) == sorted({each["pid"] for each in notes(folder, "trials")})
    assert len(notes(folder, "trials")) > 2 * len(loaders)


def test_user_code_keeps_its_home_and_directory_and_prints_to_the_log(executor, folder):
    run(executor, spec(seed=4242))
    seen = notes(folder, "trials")[-1]
    assert (seen["home"], seen["directory"]) == (str(Path.home()), str(Path.cwd()))
    assert "building seed 4242" in (folder / "workers.log").read_text()


def test_only_loopback_is_listened_on_or_connected_to(executor, kind):
    addresses = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                addresses += [ipaddress.ip_address(a.ip) for a in (each.laddr, each.raddr) if a]
    assert bool(addresses) == (kind == "ray")
    assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


def test_a_slow_trial_holds_up_no_other(executor, folder):
    executor.submit(99, spec(fault="gate"))
    collect_until(executor, lambda results: executor.steps_in_flight > 0)
    quick = [run(executor, spec(seed=seed))[0].outcome for seed in range(3)]
    (folder / "open").touch()
    assert collect_until(executor, bool)[99].outcome is Outcome.STABLE
    assert quick == [Outcome.STABLE] * 3
    assert executor.steps_in_flight == 0


def test_errors_and_lack_of_memory_are_results_that_spoil_no_later_trial(executor, folder):
    (before,), loads = run(executor, spec()), notes(folder, "loads")
    error, oom = run(executor, spec(fault="my own bug"), spec(fault="oom"))
    assert error.outcome is Outcome.ERROR
    assert "in misbehave" in error.detail
    assert error.detail.endswith("RuntimeError: my own bug")
    assert oom.outcome is Outcome.OOM
    assert [each.losses for each in run(executor, spec(), spec())] == [before.losses] * 2
    assert notes(folder, "loads") == loads


@pytest.mark.slow
def test_a_crash_and_a_hang_are_results_and_take_their_children_with_them(executor, folder):
    crash, hang = run(executor, spec(fault="segfault"), spec(fault="freeze"))
    assert (crash.outcome, hang.outcome) == (Outcome.ERROR, Outcome.TIMEOUT)
    assert "SIGSEGV" in crash.detail
    assert "stall_timeout" in hang.detail
    pids = [pid for each in notes(folder, "children") for pid in each.values()]
    assert len(pids) == 4
    assert not any(map(psutil.pid_exists, pids))
    assert [each.outcome for each in run(executor, spec(), spec())] == [Outcome.STABLE] * 2


@pytest.mark.slow
def test_a_worker_is_replaced_after_a_cuda_error_or_a_death_while_idle(executor, folder):
    (error,) = run(executor, spec(fault="CUDA error: an illegal memory access was encountered"))
    assert error.outcome is Outcome.ERROR
    assert not psutil.pid_exists(notes(folder, "trials")[-1]["pid"])
    for pid in filter(psutil.pid_exists, {each["pid"] for each in notes(folder, "trials")}):
        psutil.Process(pid).kill()
        assert wait_for(lambda pid=pid: not psutil.pid_exists(pid))
    assert [each.outcome for each in run(executor, spec(), spec())] == [Outcome.STABLE] * 2


@pytest.mark.slow
def test_a_factory_that_cannot_load_is_refused_with_its_own_error(executor, folder):
    """Last, since a refusal ends the executor's work."""
    (folder / "broken").touch()
    with pytest.raises(StabsearchError, match="ImportError: a module is missing"):
        for _ in range(3):  # each ends a worker, and there are two
            run(executor, spec(fault="CUDA error"))


DRIVER = """
import sys
import stabsearch as ss
from executors.support import misbehaving_factory

ss.search(
    misbehaving_factory(sys.argv[1]), out=sys.argv[1] + "/sweep", executor=sys.argv[2], workers=1,
    space={"params": {"fault": "freeze"}}, stall_timeout=600, device="cpu",
)
"""


@pytest.mark.slow
def test_nothing_outlives_a_killed_driver(kind, tmp_path):
    search_path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
    environment = os.environ | {"MARK": str(tmp_path), "PYTHONPATH": search_path}
    driver = subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path, kind], env=environment)
    try:
        wait_for(lambda: notes(tmp_path, "children") or driver.poll() is not None)
        started = psutil.Process(driver.pid).children(recursive=True)
        homes = {Path(each.environ().get("HOME", Path.home())) for each in started} - {Path.home()}
    finally:
        driver.kill()
        driver.wait()
    assert notes(tmp_path, "children")[0]["child"] in [process.pid for process in started]
    assert wait_for(lambda: not marked("MARK", str(tmp_path)), seconds=60)
    # A process loses its environment, and so its mark, a moment before it is gone.
    assert wait_for(lambda: all(map(gone, started)), seconds=10)
    assert len(homes) == (kind == "ray")
    assert not any(home.exists() for home in homes)
