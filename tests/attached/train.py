"""A plain training script, with switches for the ways in which real ones differ."""

import argparse
import atexit
import contextlib
import json
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--warmup", type=int, default=0)
parser.add_argument("--schedule", default="none")
parser.add_argument("--optimizer", default="adamw")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--clip", type=float, default=0)
parser.add_argument("--evaluate", type=int, default=0)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--fault", default="")
parser.add_argument("--at", type=int, default=7)
parser.add_argument("--out")
args = parser.parse_args()

if is_distributed := "RANK" in os.environ:
    dist.init_process_group("gloo")
    atexit.register(time.sleep, 0.2)  # Gloo can abort a script that ends right on a collective
rank = int(os.environ.get("RANK", 0))
torch.set_num_threads(1)
source = torch.Generator().manual_seed(0)
features = torch.randn(4096 + 128, 16, generator=source)
labels = (torch.tanh(features @ torch.randn(16, 8, generator=source)) * 2).argmax(1)
torch.manual_seed(1234)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32)
        self.second = nn.Linear(32, 32)
        self.head = nn.Linear(32, 8)

    def forward(self, x):
        hidden = F.relu(self.first(x * 0 if args.fault == "blind" else x))
        if args.fault == "detach":
            hidden = hidden.detach()
        if args.fault == "overflow":
            hidden = (hidden * 300).square() / 9e4
        if args.fault == "log":
            hidden = hidden + torch.log(hidden - 1)  # the planted NaN
        if args.fault == "sqrt":
            hidden = hidden + torch.sqrt(hidden - hidden)  # the planted gradient
        return self.head(F.relu(self.second(hidden)))


class OwnRate(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.lr = lr

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.lr * weight.grad


net = Net()
model = nn.parallel.DistributedDataParallel(net) if is_distributed else net
torch.manual_seed(1234 + rank)
weights = list(net.parameters())[: 4 if args.fault == "left_out" else None]
matrices, vectors = [w for w in weights if w.dim() > 1], [w for w in weights if w.dim() == 1]
optimizers = {
    "adamw": lambda: [torch.optim.AdamW(weights, lr=args.lr)],
    "compiled": lambda: [torch.optim.AdamW(weights, lr=args.lr)],
    "closure": lambda: [torch.optim.AdamW(weights, lr=args.lr)],
    "sgd": lambda: [torch.optim.SGD(weights, lr=args.lr, momentum=0.9)],
    "muon": lambda: [
        torch.optim.Muon(matrices, lr=args.lr),
        torch.optim.AdamW(vectors, lr=args.lr / 8),
    ],
    "own_rate": lambda: [OwnRate(weights, args.lr)],
    "half_by_hand": lambda: [torch.optim.AdamW(matrices, lr=args.lr)],
    "by_hand": list,
}[args.optimizer]()
by_hand = {"by_hand": weights, "half_by_hand": vectors}.get(args.optimizer, [])
length = args.steps // 10 if args.fault == "short_schedule" else args.steps


def share_at(step):
    if step < args.warmup:
        return (step + 1) / args.warmup
    done = min(1, (step + 1 - args.warmup) / (length + 1 - args.warmup))
    return (1 + math.cos(math.pi * done)) / 2


schedulers = []
if args.schedule == "lambda":
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, share_at) for each in optimizers]
if args.schedule == "cosine":
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, length) for each in optimizers]
scaler = torch.amp.GradScaler("cpu", enabled=args.precision == "fp16")
half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(args.precision)


def gradients(step):
    net.zero_grad()
    total = 0.0
    for _ in range(args.accumulate):
        rows = torch.randint(4096, (args.batch,))
        x = features[rows]
        if args.fault == "batch" and step + 1 == args.at and rank == is_distributed:
            x[3, 5] = math.nan
        with torch.autocast("cpu", half) if half else contextlib.nullcontext():
            loss = F.cross_entropy(model(x).float(), labels[rows]) / args.accumulate
        scaler.scale(loss).backward()
        total += loss.item()
    if args.clip:
        for each in optimizers:
            scaler.unscale_(each)
        nn.utils.clip_grad_norm_(weights, args.clip)
    losses.append(total)


losses, held_out = [], {}
for step in range(args.steps):
    if args.schedule == "hand":
        optimizers[0].param_groups[0]["lr"] = args.lr * share_at(step)
    if args.schedule == "ramp":
        optimizers[0].param_groups[0]["lr"] = args.lr * min(1.0, (step + 1) / args.warmup)
    if args.fault == "stage" and step + 1 == args.at:
        optimizers = [torch.optim.SGD(weights, lr=1000 * args.lr, momentum=0.9)]
    if args.fault == "skipped" and step + 1 >= args.at:
        print(f"step {step + 1} loss nan")
        continue
    if args.fault == "raise" and step + 1 == args.at:
        raise ValueError("the planted error")
    if args.optimizer == "closure":
        optimizers[0].step(lambda step=step: gradients(step))
    else:
        gradients(step)
        for each in optimizers:
            if args.optimizer == "compiled":
                torch.compile(each.step, backend="eager")()
            else:
                scaler.step(each)
        scaler.update()
    for weight in by_hand:
        weight.data -= args.lr * weight.grad
    for each in schedulers:
        each.step()
    if args.evaluate and (step + 1) % args.evaluate == 0:
        with torch.no_grad():
            held_out[step + 1] = F.cross_entropy(net(features[4096:]), labels[4096:]).item()
        print(f"step {step + 1} val loss {held_out[step + 1]:.6f}")
for _ in range(2100 * (args.fault == "saliency")):
    net(features[:1]).sum().backward()
if args.out:
    Path(f"{args.out}-{rank}.json").write_text(json.dumps({"losses": losses, "held_out": held_out}))
