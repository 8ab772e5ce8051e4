"""Kill a sweep's driver and workers at random moments, and audit what is left each time.

python experiments/faults/kills.py [--kills 50] [--executor ray] [--seed 0]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from stabsearch.core.seeds import seed_for
from stabsearch.core.trial import Kind

WORKLOAD = f"{Path(__file__).with_name('regression.py')}:build"
LOWEST_LR = 1e-3
PREFLIGHT_SEED = seed_for(0, Kind.PREFLIGHT)
SPACE = f"{{lr: {{low: {LOWEST_LR}, high: 30}}, warmup_steps: [0, 5], batch_size: [4, 32]}}"
BLOWS = ["worker"] * 5 + ["SIGKILL"] * 3 + ["SIGTERM", "SIGINT"]


def wait_for(condition: Callable[[], Any], seconds: float = 180) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition did not hold within {seconds} s.")
        time.sleep(0.05)
    return value


def marked(name: str, value: str) -> list[psutil.Process]:
    """The live processes that inherited this variable."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(name) == value and process.pid != os.getpid():
                found.append(process)
    return found


def stored(folder: Path) -> dict[int, Any]:
    """The finished trials, read from the file without the product's help."""
    records = {}
    with suppress(FileNotFoundError):
        for line in (folder / "study.log").read_bytes().split(b"\n")[:-1]:
            if record := (entry := json.loads(line)).get("user_attr", {}).get("record"):
                records[entry["trial_id"]] = record
    return records


@dataclass
class Audit:
    kills: Counter[str] = field(default_factory=Counter)
    trials: dict[int, Any] = field(default_factory=dict)
    lost: set[Any] = field(default_factory=set)
    left_behind: int = 0
    counted_twice: int = 0
    reported: int = 0


class Sweep:
    def __init__(self, root: Path, executor: str = "local") -> None:
        self.folder, self._register = root / "sweep", root / "register"
        self._executor, self._errors = executor, root / "stderr"
        self._register.touch()

    def start(self, *settings: str, **options: Any) -> None:
        usual = [f"space={SPACE}", "trial_steps=30", "confirm=false", "workers=2", "device=cpu"]
        usual += [f"executor={self._executor}", "budget.trials=1000000"]
        command = [sys.executable, "-m", "stabsearch", "run", WORKLOAD, "--out", str(self.folder)]
        self._signed_before = len(self.starts())
        with self._errors.open("w") as errors:
            self.driver = subprocess.Popen(
                command + [f"--set={each}" for each in (*usual, *settings)],
                env=os.environ | {"TRIAL_REGISTER": str(self._register)},
                stdout=subprocess.DEVNULL,
                stderr=errors,
                **options,
            )

    @property
    def said(self) -> str:
        return self._errors.read_text()

    def starts(self) -> list[tuple[int, int, float]]:
        """The worker, seed and rate of each trial that began, the preflight's apart."""
        rows = [line.split() for line in self._register.read_text().split("\n")[:-1]]
        return [
            (int(p), int(s), float(lr))
            for p, s, lr in rows
            if float(lr) >= LOWEST_LR and int(s) != PREFLIGHT_SEED
        ]

    def wait_for_trials(self, count: int) -> None:
        wanted = self._signed_before + count
        with suppress(TimeoutError):
            wait_for(lambda: len(self.starts()) >= wanted or self.driver.poll() is not None)
        if len(self.starts()) < wanted:
            raise RuntimeError(f"The sweep did not carry on:\n{self.said}")

    def processes(self) -> list[psutil.Process]:
        return marked("TRIAL_REGISTER", str(self._register))

    def workers(self) -> list[psutil.Process]:
        signed = {pid for pid, _, _ in self.starts()}
        return [process for process in self.processes() if process.pid in signed]

    def audit(self, audit: Audit) -> None:
        """After the driver has ended."""
        with suppress(TimeoutError):
            wait_for(lambda: not self.processes(), seconds=30)
        audit.left_behind += len(self.processes())
        now = stored(self.folder)
        audit.lost |= {number for number, old in audit.trials.items() if now.get(number) != old}
        audit.trials = now
        # A worker that began another trial had finished the one before.
        # A diagnosis is not a trial: it replays a stored one, with its seed or the next few.
        kept = {each["spec"]["seed"] + shift for each in now.values() for shift in range(20)}
        latest: dict[int, int] = {}
        for pid, seed, _ in self.starts():
            # A noisy trial builds its model a second time, on the same seed.
            if latest.get(pid, seed) != seed and latest[pid] not in kept:
                audit.lost.add(latest[pid])
            latest[pid] = seed
        specs = {json.dumps(each["spec"]) for each in now.values()}
        audit.counted_twice = len(now) - len(specs)

    def finish(self, audit: Audit, *settings: str) -> dict[str, Any]:
        """Run a few trials more, to the sweep's proper end."""
        self.start(f"budget.trials={len(stored(self.folder)) + 8}", *settings)
        if self.driver.wait() != 3:  # the map alone is inconclusive
            raise RuntimeError(f"The sweep did not finish:\n{self.said}")
        self.audit(audit)
        report: dict[str, Any] = json.loads((self.folder / "report.json").read_text())
        audit.reported = report["cost"]["trials"]
        return report


def fault_run(sweep: Sweep, blows: list[str], rng: random.Random) -> Audit:
    audit, running = Audit(), False
    for blow in blows:
        if not running:
            sweep.start()
            running = True
            if blow != "worker" and rng.random() < 0.25:
                time.sleep(rng.uniform(0.5, 4))  # somewhere in its start
            else:
                sweep.wait_for_trials(1)
        time.sleep(rng.uniform(0, 0.6))
        if blow == "worker":
            victim = rng.choice(wait_for(sweep.workers))
            victim.kill()
            wait_for(lambda victim=victim: victim not in sweep.workers())
        else:
            sweep.driver.send_signal(signal.Signals[blow])
            sweep.driver.wait()
            running = False
            sweep.audit(audit)
        audit.kills[blow] += 1
    if running:
        sweep.driver.terminate()
        sweep.driver.wait()
    sweep.finish(audit)
    return audit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--executor", choices=["local", "ray"], default="local")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # A job in the background ignores Ctrl-C, and the driver would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        sweep = Sweep(Path(root), arguments.executor)
        try:
            audit = fault_run(sweep, rng.choices(BLOWS, k=arguments.kills), rng)
        finally:
            sweep.driver.kill()
    print(f"{audit.kills.total()} kills: {dict(audit.kills)}")
    print(f"{len(audit.trials)} trials finished, and {audit.reported} are in the report")
    print(f"{len(audit.lost)} lost, {audit.counted_twice} counted twice")
    print(f"{audit.left_behind} processes left behind")
    faults = audit.lost or audit.counted_twice or audit.left_behind
    sys.exit(bool(faults or audit.reported != len(audit.trials)))


if __name__ == "__main__":
    main()
