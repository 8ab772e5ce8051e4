"""The examples of docs/clusters.md."""

import re
import subprocess

import torch
import yaml
from executors.support import DESCENT, shell, spec
from manual import blocks

import stabsearch as ss
from stabsearch.config.files import parse_overrides
from stabsearch.config.schema import validate
from stabsearch.training.loop import run_trial

GPU_BOX, ONE_NODE, SEVERAL_NODES = blocks("clusters.md", "sh")
CONFIG = """
command: [python, descent.py, "{lr}", "{seed}"]
trial_steps: 30
budget: {trials: 6}
confirm: false
workers: 1
"""
WITNESS = """
import os
print(os.environ.get("CUDA_VISIBLE_DEVICES"), file=open("gpus", "a"), flush=True)
"""
INCONCLUSIVE = 3


def sweep(example, folder):
    (folder / "descent.py").write_text(WITNESS + DESCENT)
    (folder / "sweep.yaml").write_text(CONFIG)
    done = shell(example, folder)
    assert done.returncode == INCONCLUSIVE, done
    assert ss.load(folder / "runs" / "sweep").cost.search_trials == 6


def test_workers_share_the_listed_gpus(tmp_path):
    sweep(GPU_BOX, tmp_path)
    assert set((tmp_path / "gpus").read_text().split()) == {"2", "3"}


def test_the_script_for_one_node_runs_without_slurm(tmp_path):
    sweep(ONE_NODE, tmp_path)


def test_what_needs_a_cluster_is_well_formed():
    subprocess.run(["bash", "-n"], input=SEVERAL_NODES, text=True, check=True)
    overrides = parse_overrides(re.findall(r"--set (\S+)", SEVERAL_NODES))
    for config in (overrides, yaml.safe_load(blocks("clusters.md", "yaml")[0])):
        assert validate(config, "clusters.md").ray.address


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
    exec(blocks("clusters.md", "python")[0], names)
    results = [run_trial(names["build"], spec(seed=seed), torch.device("cpu")) for seed in (0, 1)]
    assert ([each.outcome for each in results], len(bases)) == (["stable"] * 2, 1)
