"""A job under the rewinding guard, which meets a NaN at the given steps."""

import torch

import stabsearch as ss


def train(steps, nan_at, checkpoint=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    guard = ss.Guard(model, optimizer, scheduler=scheduler, rewind=True, snapshot_dir="snapshots")
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "guard": guard}
    for name, state in (checkpoint or {}).items():
        parts[name].load_state_dict(state)
    for step in steps:
        inputs = torch.randn(32, 4)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss = loss * (torch.nan if step in nan_at else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        guard.step(loss)
    return guard, {name: part.state_dict() for name, part in parts.items()}
