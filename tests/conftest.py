import os
from pathlib import Path

# Workers and commands must run this checkout, wherever the package is installed from.
_PATHS = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
