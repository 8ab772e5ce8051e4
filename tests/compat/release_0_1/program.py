"""A user's program that leans on the Python API. Run it from a copy of this folder."""

import json
from pathlib import Path

import torch
from workload import build, load

import stabsearch as ss


def stepped(trial: ss.TrialContext) -> ss.Workload:
    model = torch.nn.Linear(4, 1).to(trial.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)

    def step(ctx, batch):
        with ctx.autocast():
            loss = (model(batch[0]) - batch[1]).square().mean()
        ctx.backward(loss, optimizer)
        ctx.update(optimizer)
        return {"loss": loss}

    loader = torch.utils.data.DataLoader(load(), trial.batch_size, shuffle=True)
    return ss.Workload(model=model, batches=loader, step=step, optimizer=optimizer)


found = ss.search("config.yaml", out="new", seed=1)
assert isinstance(found, ss.Result) and found.status == "recommended"
assert found.confirmation.failures == 0 and found.baseline["verdict"] == "no_go"
assert (found.region.lr_safe < found.region.lr_limit).all()
assert {"stable", "diverged"} <= set(found.trials.outcome)
assert ss.load(found.folder).to_dict() == json.loads(Path("new/report.json").read_text())

small = {"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}, "workers": 1, "device": "cpu"}
checked = ss.check(stepped, out="checked", baseline={"lr": 0.02}, **small)
assert checked.baseline.verdict == "go"

try:
    ss.search("config.yaml", bugdet=3)
except ss.StabsearchError as error:
    print("refused:", error)

best = found.recommended
settings = {name: best[name] for name in ("lr", "warmup_steps", "precision", "batch_size")}
job = build(ss.TrialContext(**settings, seed=0, device="cpu", job_steps=40), **best.params)
guard = ss.Guard(job.model, job.optimizer, sweep="sweep", abort_on_nan_loss=True)
guard.load_state_dict(json.loads(Path("guard.json").read_text()))
try:
    for value in (0.01, 0.01, float("nan")):
        guard.step(value)
except ss.TrainingBroke as broke:
    print("broke:", broke.outcome, broke.step, broke.first_bad_step, broke.reason)
