"""One workload in every form that ranks can take, with faults that only one rank has."""

import json
import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from gpu import frameworks
from manual import blocks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stabsearch as ss

BAD_INDEX, FAULT_STEP = 17, 4
mesh_of = ss.cached(init_device_mesh)


def note(trial):
    if folder := os.environ.get("RANK_NOTES"):
        with Path(folder, "calls").open("a") as file:
            file.write(
                json.dumps({"pid": os.getpid(), "rank": trial.rank, "seed": trial.seed}) + "\n"
            )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 15), nn.Tanh()), nn.Linear(15, 3)
        self.checkpointed = False

    def forward(self, inputs):
        if not (self.checkpointed and torch.is_grad_enabled()):
            return self.head(self.body(inputs))
        return self.head(checkpoint(self.body, inputs.requires_grad_(), use_reentrant=True))


def misbehave(fault, loss):
    if fault == "nan":
        return loss * math.nan
    if fault == "constant nan":
        return torch.tensor(math.nan)
    if fault == "gradient":
        return loss + (loss * 0).sqrt()
    if fault == "overflow":
        return loss * 1e6
    if fault == "oom":
        torch.empty(2**55, device=loss.device)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(900)
    raise KeyError("mine")


def build(trial, *, form="plain", fault=None, clip=0.5):
    note(trial)
    if form == "trainer":
        return frameworks.trainer(trial)
    if form == "trainer in order":
        return frameworks.trainer(trial, train_sampling_strategy="sequential", per_step=1)
    if form.startswith("lightning"):
        return frameworks.lightning(trial, shuffle=form == "lightning")
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :3].sin()
    is_faulty = trial.rank == 1
    if fault == "sample" and is_faulty:
        inputs[BAD_INDEX] = math.nan
    if fault == "pole" and is_faulty:
        targets[BAD_INDEX] = 0.0
    model, steps = Net().to(trial.device), iter(range(1, 10**9))
    model.checkpointed = form == "reentrant"
    if form == "groups":
        torch.distributed.new_group()
    if form == "transposed step":
        model.head.weight.data = model.head.weight.data.T.contiguous().T
    if form == "float8":
        codes = torch.ones(4, device=trial.device).to(torch.float8_e4m3fn)
        model.codes = nn.Parameter(codes, requires_grad=False)
        model.register_buffer("scales", codes.clone())
    if form == "unused":
        model.spare = nn.Linear(2, 2)
    if fault == "left out":
        model.body.register_forward_hook(lambda module, args, output: output.detach())
    if fault == "inside" and is_faulty:
        model.body.register_forward_hook(
            lambda *_: misbehave(fault, None) if next(steps) == FAULT_STEP else None
        )
    if form == "manual":
        model.blocks = [model.head]
        names = {"make_model": lambda: model, "data": TensorDataset(inputs, targets)}
        names["loss"] = lambda model, batch: F.mse_loss(model(batch[0]), batch[1])
        exec(blocks("machines.md", "python")[0], names)
        return names["build"](trial)
    if form == "fsdp" and torch.distributed.is_initialized():
        mesh = mesh_of(trial.device.type, (trial.world_size,))
        fully_shard(model.head, mesh=mesh)
        fully_shard(model, mesh=mesh)
    if form == "own ddp" and torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    scale = nn.Parameter(torch.ones((), device=trial.device))  # the optimizer's alone
    groups = [{"params": model.parameters()}, {"params": [scale]}]
    optimizer = torch.optim.SGD(groups, lr=trial.lr)

    def loss(model, batch):
        outputs = scale * model(batch["x" if fault == "typo" else 0])
        value = F.mse_loss(outputs, batch[1])
        if fault == "pole":
            return value + (outputs * batch[1]).square().sum(1).sqrt().mean()
        is_timed = fault not in (None, "sample", "inside", "left out", "validation") and (
            is_faulty or fault == "all"
        )
        return misbehave(fault, value) if is_timed and next(steps) == FAULT_STEP else value

    def step(ctx, batch):
        with ctx.autocast():
            value = loss(model, batch)
        ctx.backward(value, optimizer)
        if form == "clipping step":
            nn.utils.clip_grad_norm_(model.parameters(), 0.6)
        ctx.update(optimizer)

    data = TensorDataset(inputs, targets)
    fields = {"data": data, "loss": loss, "validation": list(data)[:40]}
    if form.endswith("step"):
        fields |= {"loss": None, "step": step}
    if form == "accumulating":
        fields["micro_batch_size"] = 8
    if form in ("loader", "whole loader"):
        sampler = DistributedSampler(data, trial.world_size, trial.rank, shuffle=False)
        size = trial.batch_size // (trial.world_size if form == "loader" else 1)
        fields |= {"data": None, "batches": DataLoader(data, size, sampler=sampler)}
        fields["validation"] = DataLoader(list(data)[:40], 16)
    if fault == "validation" and is_faulty:
        fields["evaluate"] = lambda model, batch: [loss(model, batch)][1]
    if form == "waiting loader":

        def batches():
            torch.distributed.barrier()
            own = TensorDataset(*(each[trial.rank :: trial.world_size] for each in data.tensors))
            yield from DataLoader(own, trial.batch_size // trial.world_size)

        fields |= {"data": None, "batches": batches}
    if form == "shards":
        own = TensorDataset(*(each[trial.rank :: trial.world_size] for each in data.tensors))
        fields |= {"data": None, "batches": DataLoader(own, trial.batch_size // trial.world_size)}
    return ss.Workload(model=model, optimizer=optimizer, max_grad_norm=clip or None, **fields)
