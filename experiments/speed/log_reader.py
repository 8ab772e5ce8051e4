"""Time and peak memory of `stabsearch inspect` on a large log whose last step is NaN.

python experiments/speed/log_reader.py [MEGABYTES]
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINE = (
    " [2026-01-05 10:00:00] iteration {step:8d}/ 9000000 | consumed samples: {samples:12d} | "
    "elapsed time per iteration (ms): 401.7 | throughput per GPU (TFLOP/s/GPU): 151.2 | "
    "learning rate: 3.000000E-04 | global batch size:   512 |{loss} loss scale: 1.0 | "
    "grad norm: 0.913 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
TIMERS = "(min, max) time across ranks (ms):\n" + "".join(
    f"    {name:.<48}: (101.20, 133.75)\n"
    for name in ("forward-backward", "all-grads-sync", "params-all-gather", "optimizer")
)


def write_log(path: Path, size: int) -> int:
    """Returns the bad step."""
    noise, step, written = random.Random(0), 0, 0
    with path.open("w") as log:
        while written < size:
            step += 1
            loss = f" lm loss: {2 + 9 / step**0.3 + noise.gauss(0, 0.05):.6E} |"
            written += log.write(LINE.format(step=step, samples=512 * step, loss=loss) + TIMERS)
        log.write(LINE.format(step=step + 1, samples=0, loss=""))
    return step + 1


def main() -> None:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        bad_step = write_log(path, megabytes * 10**6)
        began = time.perf_counter()
        command = [sys.executable, "-m", "stabsearch", "inspect", str(path), "--json"]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        seconds = time.perf_counter() - began
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{megabytes} MB in {seconds:.0f} s ({cpu:.0f} s of CPU), peak {peak:.0f} MB")
    print(f"{megabytes / cpu:.1f} MB and {bad_step / cpu:,.0f} losses for each second of CPU")
    print(f"first bad step: {found['first_bad_step']} found, {bad_step} planted")


if __name__ == "__main__":
    main()
