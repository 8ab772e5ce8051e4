"""`space.optimizer` in an unchanged script."""

import sys

import pytest
from inline import check, search, spec_of

import stabsearch as ss
from stabsearch.core.command import Command
from stabsearch.report.launch import launch_text
from stabsearch.runners.script.run_script import run_script_trial

SCRIPT = """
import sys, torch
torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 1), torch.randn(32, 4)
lr, by_hand = float(sys.argv[1]), "by-hand" in sys.argv
groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
optimizer = torch.optim.SGD(groups, lr, momentum=0.5, weight_decay=0.3 if by_hand else 0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, 20, cycle_momentum=not by_hand)
for step in range(1, 21):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    print("step", step, "loss", loss.item())
"""
NO_TORCH = """
import sys
x = 1.0
for step in range(1, 100):
    x -= float(sys.argv[1]) * x
    print("step", step, "loss", x * x)
"""
QUICK = {"trial_steps": 20, "job_steps": 20, "budget": {"trials": 2}, "confirm": False}


def command_of(text, folder):
    (folder / "train.py").write_text(text)
    return [sys.executable, str(folder / "train.py"), "{lr}"]


@pytest.mark.slow
def test_a_script_trains_as_if_it_had_been_edited(tmp_path):
    argv = command_of(SCRIPT, tmp_path)

    def run(*words, **cell):
        command = Command(argv=(*argv, *words))
        return run_script_trial(command, tmp_path, spec_of(0.1, steps=15, **cell), lambda _: None)

    result = run(optimizer=(("momentum", 0.5), ("weight_decay", 0.3)))
    assert len(result.losses) == 15
    assert result.losses == run("by-hand").losses
    assert result.optimizers.rewritten == ["momentum"]


@pytest.mark.slow
def test_a_sweep_maps_the_values(tmp_path):
    space = {"lr": 0.1, "optimizer": {"weight_decay": [0.01, 0.3]}}
    result = search(
        None, tmp_path / "out", command=command_of(SCRIPT, tmp_path), space=space, **QUICK
    )
    assert result.region["optimizer.weight_decay"].tolist() == [0.01, 0.3]


@pytest.mark.slow
def test_one_value_of_an_option_that_its_optimizer_lacks_is_refused(tmp_path):
    space = {"optimizer": {"beta2": 0.95}}
    with pytest.raises(ss.StabsearchError, match="no group of SGD has a number for beta2"):
        search(None, tmp_path / "out", command=command_of(SCRIPT, tmp_path), space=space, **QUICK)


def test_a_script_that_steps_no_torch_optimizer_is_refused(tmp_path):
    config = {"baseline": {"lr": 0.1}, "space": {"optimizer": {"momentum": [0, 0.9]}}}
    with pytest.raises(ss.StabsearchError, match=r"put \{momentum\} in the command"):
        check(None, tmp_path / "out", command=command_of(NO_TORCH, tmp_path), **config)


def test_the_launch_text_says_what_to_set_and_keeps_a_param_called_optimizer():
    launch = {"style": "command", "argv": ["train", "{lr}", "{optimizer}"]}
    spec = spec_of(params=(("optimizer", "adamw"),), optimizer=(("weight_decay", 0.1),))
    command, _, advice = launch_text(launch, spec.settings.to_dict()).splitlines()
    assert command == "train 0.01 adamw"
    assert "set weight_decay=0.1 in each group that has weight decay" in advice
