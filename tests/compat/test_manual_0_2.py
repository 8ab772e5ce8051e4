"""The programs that release 0.2's manual shows, as it shows them."""

import math
import sys
from functools import partial
from pathlib import Path

import inline
import manual
import pytest
import torch
from executors.support import shell
from ruamel.yaml import YAML
from test_docs import SCRIPT

import stabsearch as ss
from stabsearch.config.schema import validate

blocks = partial(manual.blocks, folder=Path(__file__).with_name("release_0_2") / "manual")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_getting_started(tmp_path, monkeypatch):
    sweep, check = blocks("getting-started.md", "sh")
    assert shell(sweep, tmp_path).returncode == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "workload", raising=False)
    names = {}
    exec(blocks("getting-started.md", "python")[0] + blocks("reports.md", "python")[0], names)
    del sys.modules["workload"]
    job = names["job"]
    assert job.loss(job.model, job.validation[:]) < 1  # a constant guess scores 1.39
    assert len(names["study"].trials) > 12
    assert shell(check, tmp_path).stdout.endswith("launching\n")


@pytest.mark.slow
def test_the_factories():
    exec("".join(blocks("factory.md", "python")), names := {"__name__": "__main__"})
    assert names["result"].status == "recommended"
    assert inline.trial_of(names["build_gan"]).outcome == "stable"


@pytest.mark.slow
def test_the_script_and_the_logs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (command,) = blocks("scripts.md", "sh")
    done = shell(
        command.replace(" -- ", " --set budget.trials=6 --set confirm.runs=2 -- "), tmp_path
    )
    assert done.returncode == 0 and "python train.py --lr " in done.stdout, done
    (tmp_path / "train.log").write_text("it 10 L=2.0\nit 20 L=nan\n")
    assert shell(blocks("logs.md", "sh")[1], tmp_path).returncode == 1


def test_the_configs():
    example = blocks("config.md", "yaml")[0]
    pattern, _, templated = blocks("scripts.md", "yaml")
    configs = [validate(YAML().load(text), "") for text in (example, pattern + templated)]
    assert (configs[0].budget.share, configs[1].templates) == (0.3, {"config": "train.yaml"})


def test_the_study():
    exec(blocks("optuna.md", "python")[0], names := {})
    assert names["result"].region.lr_limit.item() == pytest.approx(0.25, rel=0.3)


def test_the_guards():
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(4)]
    names = {"ss": ss, "torch": torch, "model": model, "optimizer": optimizer, "loader": loader}
    names["criterion"] = torch.nn.CrossEntropyLoss()
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    loop, checkpoint = blocks("guard.md", "python")[:2]
    exec(loop + checkpoint, names)
    loader[2][0].fill_(math.nan)
    exec(blocks("rewinding.md", "python")[0], names)
    assert [each.step for each in names["guard"].rewinds] == [3]
    with pytest.raises(ss.TrainingBroke, match="step 3"):
        exec(loop, names)
