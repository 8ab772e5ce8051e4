"""A factory's trials, in real workers, lose none of the user's data and reach no tracker."""

import os
import sys

import pytest
from compat.stored import contents

import stabsearch as ss

pytestmark = pytest.mark.slow

TRACKER = """
import os
def init(mode=None):
    with open("tracker.log", "a") as log:
        log.write(f"{mode or os.environ.get('WANDB_MODE', 'online')}\\n")
"""
FACTORY = """
import glob, json, os, pickle, torch, wandb, stabsearch as ss

@ss.cached
def load():
    if not os.path.exists("tokens.pt"):
        torch.save(torch.randn(256, 4), "tokens.pt")
    return torch.load("tokens.pt")

def build(trial):
    wandb.init()
    wandb.init(mode="online")
    model, rows = torch.nn.Linear(4, 1), load() * json.load(open("settings.json"))["gain"]
    assert not glob.glob("last*"), "it would resume from another trial"
    if not os.path.exists("download.bin"):
        open("download.bin", "wb").close()

    def loss(model, batch):
        for name in ("best.pt", "last"):
            torch.save(model.state_dict(), name)
        with open("last.pkl", "wb") as file:
            pickle.dump(0, file)
        os.makedirs("last-step", exist_ok=True)
        open("last-step/state.json", "w").close()
        with open("results.json", "w") as results:
            results.write("a trial's")
        return (model(batch)[:, 0] - batch.sum(1)).square().mean()

    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
    return ss.Workload(model=model, data=rows, loss=loss, optimizer=optimizer)
"""
QUICK = {"trial_steps": 20, "job_steps": 40, "confirm": {"runs": 2}, "workers": 1, "device": "cpu"}


def test_checkpoints_stay_in_the_trial_and_a_changed_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    files = {"model.py": FACTORY, "wandb.py": TRACKER, "best.pt": "kept", "results.json": "kept"}
    for name, text in (files | {"settings.json": '{"gain": 1, "late": 1}'}).items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)

    def check():
        return ss.check("model.py:build", out=".out", baseline={"lr": 0.05}, **QUICK)

    assert check().baseline.verdict == "go"
    after = {name: data for name, data in contents(tmp_path).items() if name[0] != "."}
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"tokens.pt", "download.bin", "tracker.log"}
    assert set(after["tracker.log"].split()) == {b"disabled"}
    assert "WANDB_MODE" not in os.environ

    # The job itself is the first to save for real, so it resumes from nothing.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    try:
        ss.train(".out")
    finally:
        del sys.modules["wandb"], sys.modules["model"]
    assert (tmp_path / "last").exists()

    # No short run would show this one.
    (tmp_path / "settings.json").write_text('{"gain": 1, "late": 2}')
    with pytest.raises(ss.StabsearchError, match=r"has changed \(settings\.json\)"):
        check()
