"""An fp16 job under a loss scaler, whose checkpoint is followed by one NaN batch."""

import argparse
import atexit
import json
import math
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
teacher = torch.randn(8, 3)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
model = net
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    atexit.register(time.sleep, 0.2)  # Gloo can abort a script that ends right on a collective
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
first, last = 0, 100
if args.resume:
    saved = torch.load(args.resume)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    first, last = 100, 300

for step in range(first + 1, last + 1):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    y = (x @ teacher).argmax(1)
    if step == 170 and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        x[0, 0] = math.nan
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

if rank == 0 and not args.resume:
    torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
elif rank == 0:
    x = torch.randn(1000, 8)
    print(
        json.dumps(
            {"accuracy": float((net.eval()(x).argmax(1) == (x @ teacher).argmax(1)).float().mean())}
        )
    )
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
