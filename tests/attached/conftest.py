import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from stabsearch.core.command import Command
from stabsearch.core.experiment import Experiment
from stabsearch.core.seeds import seed_for
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.processes.isolation import Protection
from stabsearch.runners.script.attached import AttachedRunner

HERE = Path(__file__).parent
OWN_SEED = seed_for(0, Kind.LONGER, "race")
# Forks of a process that has imported torch, which is most of a small script's time.
WITH_TORCH = multiprocessing.get_context("forkserver")
WITH_TORCH.set_forkserver_preload(["torch", "torch._dynamo"])
AS_MAIN = """
import os, runpy, sys
os.chdir(folder)
sys.argv = argv
runpy.run_path(argv[0], run_name="__main__")
"""


class Scripts:
    """Runs scripts in one folder, by themselves and attached. One import server serves them all."""

    def __init__(self, folder):
        self.folder = folder
        self._runner = AttachedRunner(Command(argv=()), folder, Protection())
        self._libraries = None
        for script in HERE.glob("train*.py"):
            shutil.copy(script, folder)

    @staticmethod
    def command(flags, script="train.py", launcher=(sys.executable,)):
        return [*launcher, script, *flags.split()]

    def alone(self, flags, rank=0, **how):
        """What the script itself saw."""
        command = self.command(f"{flags} --out alone", **how)
        if how:
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        else:
            names = {"folder": self.folder, "argv": command[1:]}
            process = WITH_TORCH.Process(target=exec, args=(AS_MAIN, names))
            process.start()
            process.join()
            assert process.exitcode == 0
        return self.saved("alone", rank)

    def saved(self, name, rank=0):
        return json.loads((self.folder / f"{name}-{rank}.json").read_text())

    def look(self, flags, job_steps=0, **how):
        cell = Cell(warmup_steps=0, precision="fp32", batch_size=32)
        spec = TrialSpec(settings=cell.at(1.0), seed=OWN_SEED, steps=1, job_steps=job_steps)
        return self._run(flags, replace(spec, experiment=Experiment(survey=True)), **how)

    def trial(self, flags, steps, *, own=None, change=None, how=None, **fields):
        """With the script's own settings, but for `change`."""
        own = own or self.look(flags, **how or {}).survey
        cell = Cell(warmup_steps=own.warmup_steps, precision=own.precision, batch_size=32)
        fields = {"seed": OWN_SEED, "job_steps": own.job_steps, "kind": Kind.LONGER} | fields
        settings = cell.at(own.lr).changed(change or {})
        spec = TrialSpec(settings=settings, steps=steps, own=own, **fields)
        return self._run(flags, spec, **how or {})

    def _run(self, flags, spec, *, forks=True, **how):
        self._runner._command = Command(argv=tuple(self.command(flags, **how)))
        spec = replace(spec, libraries=self._libraries if forks else None)
        result = self._runner(spec, lambda step: None)
        self._libraries = self._libraries or result.libraries
        return result

    def stabsearch(self, *words):
        command = [sys.executable, "-m", "stabsearch", *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def sweep(self, verb, out, flags, *options, **how):
        words = [verb, "--json", "--out", out, "--set", "workers=1", *options]
        done = self.stabsearch(*words, "--", *self.command(flags, **how))
        return json.loads(done.stdout) | {"exit_code": done.returncode}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
        yield Scripts(tmp_path_factory.mktemp("scripts"))


@pytest.fixture
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    return [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2"]
