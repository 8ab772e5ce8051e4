import json
import signal
import time
from itertools import dropwhile, pairwise

import psutil
import pytest
import yaml
from executors.support import DESCENT, gone

from stabsearch.store.journal import Journal
from stabsearch.store.records import Spent

CHECK = ("submit", "tiny", "--check", "--set", "baseline.warmup_steps=0")
TIMED = """
command: [python, -S, descent.py, "{lr}", "{seed}"]
space: {lr: [0.003, 0.01, 0.03]}
job_steps: 20000
trial_steps: 30
budget: {share: 0.1, time: 1h}
workers: 1
"""


def stored_values(folder, name):
    """Each value that one of the journal's attributes has had."""
    *whole_lines, _ = (folder / "study.log").read_text().split("\n")
    lines = map(json.loads, whole_lines)
    return [line["user_attr"][name] for line in lines if name in line.get("user_attr", ())]


@pytest.mark.slow
def test_killing_the_server_loses_nothing(server):
    """One sweep runs and two wait, each with a launch script that outlasts the restart."""
    server.allow(14)
    server.start()
    scripts = []
    for count, arguments in enumerate(
        [
            ("submit", "tiny", "--out", "saved"),
            (*CHECK, "--set", "baseline.lr=50", "--wait", "--json"),
            ("submit", "tiny", "--wait", "--set", "confirm=false", "--set", "budget.trials=3"),
        ]
    ):
        scripts.append(server.popen(*arguments))
        server.until(lambda n=count: len(server.http.get("/api/sweeps").json()["sweeps"]) > n)
    ids = [sweep["id"] for sweep in server.http.get("/api/sweeps").json()["sweeps"]][::-1]
    before = server.until(lambda: server.get(f"{ids[0]}/trials")["trials"])
    assert [server.get(id)["state"] for id in ids] == ["running", "queued", "queued"]
    driver = server.driver(ids[0])
    (worker,) = driver.children()

    # A driver that is slow to end still holds its folder when the next server starts.
    frozen = [driver, *driver.parents()[:2]]  # its reapers would wake it
    for process in frozen:
        process.suspend()
    try:
        server.process.kill()
        server.process.wait()
        server.start()
        time.sleep(1)  # time enough to start a sweep, which it must not
        assert [server.get(id)["position"] for id in ids] == [1, 2, 3]
    finally:
        for process in frozen:
            process.resume()
    server.until(lambda: gone(driver) and gone(worker))
    server.allow()

    outputs = [script.communicate(timeout=400) for script in scripts]
    assert [script.returncode for script in scripts] == [0, 1, 3], outputs
    sweeps = [server.get(id) for id in ids]
    assert [sweep["state"] for sweep in sweeps] == ["done"] * 3
    assert [sweep["answer"] for sweep in sweeps] == ["recommended", "no_go", "inconclusive"]
    assert sweeps[0]["ended"] <= sweeps[1]["started"] <= sweeps[1]["ended"] <= sweeps[2]["started"]
    after = {trial["number"]: trial for trial in server.get(f"{ids[0]}/trials")["trials"]}
    assert all(after[trial["number"]]["seconds"] == trial["seconds"] for trial in before)

    report = server.get(f"{ids[0]}/report")
    assert report["cost"]["search_trials"] <= 16
    saved = yaml.safe_load((server.folder / "saved/recommended.yaml").read_text())
    assert saved == report["recommended"]
    assert "Launch with" in outputs[0][0]
    assert json.loads(outputs[1][0]) == server.get(f"{ids[1]}/report")
    assert "Number 2 in the queue" in outputs[2][1]
    assert server.http.get(f"/api/sweeps/{ids[2]}/recommended.yaml").status_code == 404

    server.post(f"{ids[2]}/extend", {"set": {"budget.trials": 6}}).raise_for_status()
    assert server.reaches(ids[2], "done", "failed")["error"] is None
    assert server.get(f"{ids[2]}/report")["cost"]["search_trials"] == 6


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_no_gpu_goes_to_two_sweeps(server, variable):
    """The GPU ids are fake: the sweeps are cancelled before they train."""
    server.allow(0)
    server.start("--parallel", "9", env={variable: "4,7"})

    def gpus_of(id):
        environment = server.until(lambda: server.driver(id)).environ()
        assert "STABSEARCH_TOKEN" not in environment
        return environment[variable]

    first, pair, last = server.submit(), server.submit({"ranks": 2}), server.submit()
    refusal = server.http.post("/api/sweeps", json={"workload": "tiny", "set": {"ranks": 4}})
    assert "ranks is over this service's limit of 2" in refusal.text
    assert gpus_of(first) == "4"
    driver = server.driver(first)
    server.post(f"{first}/cancel")
    assert gpus_of(pair) == "4,7"
    assert gone(driver)
    assert server.get(last)["state"] == "queued"
    server.post(f"{pair}/cancel")
    assert gpus_of(last) == "4"
    assert server.get(first)["state"] == "cancelled"


def test_a_killed_sweep_starts_again_but_not_for_ever(server):
    server.allow(0)
    id = server.start().submit()
    for _ in range(4):
        driver = server.until(lambda: server.driver(id))
        driver.kill()
        server.until(lambda driver=driver: gone(driver))
    assert "killed 4 times" in server.reaches(id, "failed")["error"]


@pytest.mark.slow
def test_stopping_the_server_keeps_its_sweeps_and_its_token(server):
    server.allow(0)
    (server.folder / "other.yaml").write_text("workload: tiny.py:build\n")
    server.start("--workload", "other=other.yaml", env={"STABSEARCH_TOKEN": ""})
    token = (server.folder / "data/token").read_text().strip()
    assert f"Token: {token}\n" in server.printed
    assert (server.folder / "data/token").stat().st_mode & 0o077 == 0
    assert server.http.get("/api/sweeps").status_code == 401
    listening = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    server.http.headers["Authorization"] = f"Bearer {token}"
    dropped, kept = server.submit(workload="other"), server.submit()
    driver = server.until(lambda: server.driver(dropped))
    with server.http.stream("GET", f"/api/sweeps/{kept}/events") as stream:
        server.process.send_signal(signal.SIGTERM)
        stream.read()
    assert server.process.wait(120) == 130
    assert gone(driver)
    assert "Traceback" not in (server.folder / "server.txt").read_text()

    server.start(env={"STABSEARCH_TOKEN": ""})
    server.http.headers["Authorization"] = f"Bearer {token}"
    server.reaches(kept, "running")
    assert "no longer offers other" in server.get(dropped)["error"]


@pytest.mark.slow
def test_a_sweep_that_starts_again_keeps_what_it_decided_by_the_clock(server):
    """Its longer runs, whose length follows from the time that is left, wait at the gate."""
    wait = "    while step == 60 and open('gate').read() == '0': time.sleep(0.02)\n"
    (server.folder / "descent.py").write_text(f"import time{DESCENT}{wait}")
    (server.folder / "descent.yaml").write_text(TIMED)
    server.allow(0)
    id = server.start("--workload", "descent=descent.yaml").submit(workload="descent")
    folder = server.folder / "data/sweeps" / id
    server.until(lambda: server.get(id)["progress"] and any(stored_values(folder, "decisions")))
    server.close()
    server.allow()
    server.start("--workload", "descent=descent.yaml")
    assert server.reaches(id, "done", "failed")["answer"] == "recommended"

    *decided, at_the_end = dropwhile(lambda each: not each, stored_values(folder, "decisions"))
    assert decided and not at_the_end
    assert all(old.items() < new.items() for old, new in pairwise(decided))


@pytest.mark.slow
def test_an_extension_has_only_what_is_left_of_the_time_limit(server):
    """Its command sleeps for longer than this test would wait."""
    id = server.start("--workload", "idle=idle.yaml").submit({"budget.time": "1h"}, "idle")
    server.until(lambda: server.get(id)["progress"])
    server.post(f"{id}/cancel")
    server.until(lambda: not server.driver(id))
    folder = server.folder / "data/sweeps" / id
    Journal(folder, writable=False).note_spending(Spent(seconds=3600))
    server.post(f"{id}/extend").raise_for_status()
    assert server.reaches(id, "done", "failed")["answer"] == "inconclusive"
