"""Real Tune jobs on one private Ray. `test_searcher.py` runs this, and reads what it saves."""

import math
import pickle
import sys
from pathlib import Path

import ray
from manual import blocks
from ray import tune

import stabsearch as ss

scratch, found = Path(sys.argv[1]), {}
options = {"_node_ip_address": "127.0.0.1", "_temp_dir": str(scratch), "include_dashboard": False}
ray.init(address="local", num_cpus=1, object_store_memory=100 * 2**20, **options)

names = {"__name__": "__main__"}
exec(blocks("optuna.md", "python")[0].partition("study = ")[0], names)
exec(blocks("optuna.md", "python")[2], names)
found["manual"] = names["searcher"].study
(later := ss.StabilitySearcher()).restore_from_dir(str(scratch / "ray_results" / "limits"))
found["read later"] = later.study


def train(config):
    x, lr = 1.0, config["optimizer"]["lr"]
    for _ in range(16):
        tune.report({"loss": 4 * x * x if abs(x) < 3 else math.nan})
        x -= lr * 8 * x


searcher = ss.StabilitySearcher(seed=0)
tune.Tuner(
    train,
    param_space={"optimizer": {"lr": tune.loguniform(1e-3, 10), "betas": tune.choice([[0, 1]])}},
    tune_config=tune.TuneConfig(
        search_alg=searcher,
        scheduler=tune.schedulers.ASHAScheduler(max_t=16, grace_period=4, reduction_factor=2),
        metric="loss",
        mode="min",
        num_samples=10,
        reuse_actors=True,
    ),
    run_config=tune.RunConfig(verbose=0),
).fit()
found["scheduled"] = searcher.study

(scratch / "found").write_bytes(pickle.dumps(found))
ray.shutdown()
