"""How long listing and status take with 1,000 stored sweeps and 20 clients polling on loopback.

Run: python experiments/speed/service.py
One real sweep trains throughout, 99 wait, and the rest are cancelled.
"""

import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any

SWEEPS, WAITING, CLIENTS, SECONDS = 1000, 99, 20, 15
TARGET_MS = 100
TOKEN = secrets.token_urlsafe()
STABSEARCH = [sys.executable, "-m", "stabsearch"]


def call(connection: HTTPConnection, path: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    connection.request(
        "POST" if body else "GET", f"/api/{path}", body and json.dumps(body), headers
    )
    response = connection.getresponse()
    answer = json.load(response)
    if response.status != 200:
        raise RuntimeError(f"{path}: {response.status} {answer}")
    return answer


def fill(port: int) -> list[str]:
    connection = HTTPConnection("127.0.0.1", port)
    request = {"workload": "starter", "set": {"job_steps": 2_000_000, "workers": 1}}
    ids = []
    for number in range(SWEEPS):
        ids.append(call(connection, "sweeps", request)["id"])
        if 0 < number < SWEEPS - WAITING:
            call(connection, f"sweeps/{ids[-1]}/cancel", {"set": {}})
    while not ((first := call(connection, f"sweeps/{ids[0]}"))["progress"] or {}).get("trials"):
        if first["state"] not in ("queued", "running"):
            raise RuntimeError(f"The sweep that was to train throughout has ended: {first}")
        time.sleep(0.5)
    return ids


def poll(port: int, ids: list[str], pause: float, seed: int) -> dict[str, list[float]]:
    """Half the requests are for the first page and the running sweep, half for any other."""
    connection, chance = HTTPConnection("127.0.0.1", port), random.Random(seed)
    taken: dict[str, list[float]] = {"listing": [], "status": []}
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        paths = {
            "listing": chance.choice(["sweeps", f"sweeps?cursor={chance.randint(30, SWEEPS)}"]),
            "status": f"sweeps/{chance.choice([ids[0], chance.choice(ids)])}",
        }
        for name, path in paths.items():
            began = time.perf_counter()
            call(connection, path)
            taken[name].append(1000 * (time.perf_counter() - began))
            time.sleep(chance.uniform(0, 2 * pause))
    return taken


def measure(port: int) -> bool:
    ids, met = fill(port), True
    print(f"{SWEEPS:,} sweeps, {CLIENTS} clients, {os.cpu_count()} cores. Target: {TARGET_MS} ms")
    for label, pause in [("four requests a second each", 0.25), ("without a pause", 0.0)]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(poll, port, ids, pause, seed) for seed in range(CLIENTS)]
        for name in ("listing", "status"):
            times = [each for client in clients for each in client.result()[name]]
            cuts = statistics.quantiles(times, n=100)
            met &= cuts[94] < TARGET_MS
            print(
                f"{name:8} {label:28} median {cuts[49]:6.1f} ms  "
                f"p95 {cuts[94]:6.1f} ms  ({len(times):,} requests)"
            )
    return met


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*STABSEARCH, "init", folder], check=True, capture_output=True)
        serve = ["serve", "--port=0", "--parallel=1", f"--data={folder}/data"]
        with subprocess.Popen(
            [*STABSEARCH, *serve, f"--workload=starter={folder}/stabsearch.yaml"],
            env={**os.environ, "STABSEARCH_TOKEN": TOKEN},
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                address = next(line for line in server.stdout or () if line.startswith("Serving"))
                met = measure(int(address.rpartition(":")[2]))
            finally:
                server.terminate()
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
