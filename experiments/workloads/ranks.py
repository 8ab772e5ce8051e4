"""One transformer, swept in one process, under DDP and sharded.

python experiments/workloads/ranks.py
"""

import tempfile

import torch
from corpora import manual_passages
from language_models import CONTEXT, Transformer, next_character
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stabsearch as ss

mesh_of = ss.cached(init_device_mesh)


def build(trial: ss.TrialContext, *, sharded: bool = False) -> ss.Workload:
    model = Transformer(qk_norm=False).to(trial.device)
    for part in [*model.blocks, model] if sharded else []:
        fully_shard(part, mesh=mesh_of(trial.device.type, (trial.world_size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)
    data = manual_passages(CONTEXT)
    return ss.Workload(model=model, data=data, loss=next_character, optimizer=optimizer)


def limit(ranks: int, sharded: bool, seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        result = ss.search(
            f"{__file__}:build",
            out=folder,
            ranks=ranks,
            workers=1,
            space={"warmup_steps": 10, "params": {"sharded": sharded}},
            job_steps=400,
            budget={"trials": 20},
            confirm=False,
            scan=False,
            seed=seed,
        )
    cell = result.region.iloc[0]
    return f"{cell.lr_limit:.3g} ({cell.lr_limit_low:.3g} to {cell.lr_limit_high:.3g})"


def main() -> None:
    for name, ranks, sharded in [
        ("one process", 1, False),
        ("DDP", 2, False),
        ("sharded", 2, True),
    ]:
        print(name, *(limit(ranks, sharded, seed) for seed in range(3)), sep=" | ")


if __name__ == "__main__":
    main()
