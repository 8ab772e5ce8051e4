"""A worker's memory over many LoRA trials on one frozen base, and whether the base is intact.

python experiments/speed/memory.py [--trials 500]
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from torch import nn

import stabsearch as ss

WIDTH, RANK = 256, 4


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(WIDTH, RANK, bias=False), nn.Linear(RANK, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.frozen(inputs) + self.up(self.down(inputs))


def lora_factory(log: Path) -> Callable[[ss.TrialContext], ss.Workload]:
    """Each call logs the worker's memory, and the state in which it found the base."""

    @ss.cached
    def load() -> tuple[nn.Sequential, list[tuple[torch.Tensor, torch.Tensor]]]:
        base = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
        )
        inputs = torch.randn(64, WIDTH)
        return base.requires_grad_(False), list(
            zip(inputs, inputs[:, :1].expand_as(inputs), strict=True)
        )

    def build(trial: ss.TrialContext) -> ss.Workload:
        base, data = load()
        digest = hashlib.sha256()
        for tensor in base.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
        found = {
            "seed": trial.seed,
            "base": digest.hexdigest(),
            "address": base[0].weight.data_ptr(),
            "mb": psutil.Process().memory_info().rss / 2**20,
        }
        with log.open("a") as file:
            file.write(json.dumps(found) + "\n")
        model = nn.Sequential(Adapted(base[0]), base[1], Adapted(base[2]))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return ss.Workload(
            model=model,
            data=data,
            loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
            optimizer=torch.optim.SGD(trained, lr=trial.lr),
        )

    return build


def sweep(root: Path, trials: int) -> tuple[Any, list[dict[str, Any]]]:
    result = ss.search(
        lora_factory(root / "log"),
        out=root / "sweep",
        space={
            "warmup_steps": 0,
            "precision": ["fp32", "fp16-mixed", "bf16-true"],
            "batch_size": 8,
        },
        trial_steps=10,
        budget={"trials": trials},
        confirm=False,
        workers=1,
    )
    calls = [json.loads(line) for line in (root / "log").read_text().splitlines()]
    # The preflight also calls the factory in the middle of a run, when the base may be cast.
    seeds = set(result.trials.seed)
    return result, [calls[0], *(call for call in calls if call["seed"] in seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    with tempfile.TemporaryDirectory() as root:
        result, calls = sweep(Path(root), parser.parse_args().trials)
    tenth = len(calls) // 10
    early, late = (
        median(c["mb"] for c in part) for part in (calls[tenth:][:tenth], calls[-tenth:])
    )
    states, copies = (len({call[key] for call in calls}) for key in ("base", "address"))
    print(f"{result.cost.trials} trials on one worker: {dict(result.outcomes)}")
    print(f"worker memory: {early:.1f} MB in the second tenth, {late:.1f} MB in the last")
    print(f"the base was found in {states} state(s), at {copies} address(es)")
    sys.exit(states != 1)


if __name__ == "__main__":
    main()
