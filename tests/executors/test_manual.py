"""The examples of docs/machines.md."""

import re
import subprocess

import pytest
import torch
import yaml
from executors.support import DESCENT, shell, spec
from manual import blocks

import stabsearch as ss
from stabsearch.config.reading import parse_overrides
from stabsearch.config.schema import validate
from stabsearch.runners.factory.loop import run_trial

GPU_BOX = blocks("machines.md", "sh")[0]
SLURM = blocks("machines.md", "sh", "SLURM")
CONFIG = """
command: [python, descent.py, "{lr}", "{seed}"]
trial_steps: 30
budget: {trials: 6}
confirm: false
writable: .
"""
WITNESS = """
import os
print(os.environ.get("CUDA_VISIBLE_DEVICES"), file=open("gpus", "a"), flush=True)
"""
INCONCLUSIVE = 3


@pytest.mark.slow
def test_workers_share_the_listed_gpus(tmp_path):
    (tmp_path / "descent.py").write_text(WITNESS + DESCENT)
    (tmp_path / "sweep.yaml").write_text(CONFIG)
    done = shell(GPU_BOX, tmp_path)
    assert done.returncode == INCONCLUSIVE, done
    assert set((tmp_path / "gpus").read_text().split()) == {"2", "3"}


@pytest.mark.parametrize("script", SLURM, ids=["one node", "several nodes"])
def test_a_slurm_script_is_well_formed(script):
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert validate(parse_overrides(re.findall(r"--set (\S+)", script)), "").model_fields_set


def test_the_recipe_for_several_nodes_gives_up_when_its_head_dies(tmp_path):
    for name in ("srun", "ray"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> {name}.log\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    done = shell(
        SLURM[1], tmp_path, {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_CPUS_PER_TASK": "16"}
    )
    assert done.returncode == 1
    assert (tmp_path / "ray.log").read_text().startswith("get-auth-token --generate")
    assert " -c 16 " in (tmp_path / "srun.log").read_text()


def test_the_ray_config_is_valid():
    assert validate(yaml.safe_load(blocks("machines.md", "yaml", "Ray")[0]), "").ray.address


def test_a_frozen_base_is_loaded_once():
    bases = []

    def load_pretrained():
        bases.append(torch.nn.Linear(4, 4))
        return bases[-1]

    names = {
        "__name__": "example",
        "ss": ss,
        "load_pretrained": load_pretrained,
        "WithAdapters": lambda base: torch.nn.Sequential(base, torch.nn.Linear(4, 1)),
        "data": torch.randn(32, 4),
        "loss": lambda model, batch: model(batch).square().mean(),
    }
    exec(blocks("factory.md", "python", "A frozen base")[0], names)
    results = [run_trial(names["build"], spec(seed=seed), torch.device("cpu")) for seed in (0, 1)]
    assert ([each.outcome for each in results], len(bases)) == (["stable"] * 2, 1)
