import json
import random
import sys
from pathlib import Path

settings, x = json.loads(Path(sys.argv[1]).read_text()), 3.0
random.seed(settings["seed"])
for step in range(1, settings["steps"] + 1):
    error = x - random.gauss(0, 0.2)
    x -= settings["lr"] * error
    print(f"step {step} loss {error * error:.5g}")
print(f"val loss {0.04 + x * x:.5g}")
