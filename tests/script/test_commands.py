import json
import shlex
import subprocess
import sys

import psutil
import pytest
from inline import search, spec_of

import stabsearch as ss
from stabsearch.core.command import Command
from stabsearch.core.trial import Outcome
from stabsearch.driver import read_summary
from stabsearch.processes.isolation import Protection
from stabsearch.runners.script.run_script import run_script_trial
from stabsearch.service.views import trial_view

# Real gradient descent with no torch to import. It diverges above a rate of 2 / 8.
DESCENT = """
import os, random, sys
lr, seed, every, form = float(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
assert os.environ["WANDB_MODE"] == "disabled"
random.seed(seed)
x = 1.0
for step in range(10**9):
    error = x - random.gauss(0, 0.01)
    x -= lr * 8 * error
    if step % every == 0:
        print(form % (step, 4 * error * error))
"""
TRAINER = """
import sys, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)).half()
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (64, 6))]
arguments = TrainingArguments(
    sys.argv[2], learning_rate=float(sys.argv[1]), max_steps=20, logging_steps=1, use_cpu=True,
    optim="adamw_torch", save_strategy="no", report_to=[],
)
Trainer(model, arguments, train_dataset=data).train()
"""
RANKS = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
open(f"{sys.argv[2]}/pids", "a").write(f"{os.getpid()}\\n")
weight = torch.ones(1, requires_grad=True)
for step in range(1, 10**9):
    loss = 4 * weight.square().sum() * (float("nan") if rank == 1 and step == 7 else 1)
    print(f"rank {rank} step {step} loss {loss.item():.6f}")
    (gradient,) = torch.autograd.grad(loss, weight)
    dist.all_reduce(gradient)
    weight.data -= float(sys.argv[1]) * gradient / 2
"""


@pytest.fixture
def descent(tmp_path):
    (tmp_path / "descent.py").write_text(DESCENT)

    def command(lr="{lr}", seed="{seed}", every=1, form="step %d loss %.6g"):
        return [sys.executable, "-S", str(tmp_path / "descent.py"), lr, seed, str(every), form]

    return command


def sweep(command, tmp_path, **config):
    return search(None, tmp_path / "out", command=command, **{"budget": {"trials": 12}} | config)


@pytest.mark.slow
def test_an_endless_script_is_swept_from_the_command_line(descent, tmp_path):
    words = [
        "run",
        "--json",
        "--set=budget.trials=12",
        "--set=confirm.runs=3",
        "--",
        *descent(every=5),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "stabsearch", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (cell,) = report["region"]
    assert cell["lr_limit"] == pytest.approx(0.25, rel=0.2)
    assert report["recommended"]["lr"] <= 0.125
    assert (report["confirmation"]["runs"], report["confirmation"]["steps"]) == (3, 1000)
    assert shlex.split(report["launch"])[3] == str(report["recommended"]["lr"])


@pytest.mark.slow
def test_identical_repeats_count_as_one_run(descent, tmp_path):
    result = sweep(descent(seed="0"), tmp_path)
    assert (result.confirmation.runs, result.confirmation.risk_upper_95) == (1, 0.95)


@pytest.mark.slow
def test_an_unknown_format_is_an_error_until_it_has_a_pattern(descent, tmp_path):
    command = descent(form="@%d objective -> %.6g")
    script = tmp_path / "descent.py"
    script.write_text(DESCENT.replace("10**9", "200"))
    with pytest.raises(ss.StabsearchError, match="No loss was found"):
        sweep(command, tmp_path)
    result = sweep(command, tmp_path, loss_pattern=r"@(?P<step>\d+) objective -> (?P<loss>\S+)")
    assert result.status == "recommended"


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({"lr": "0.05", "form": "step %d loss %.6g, asked for {lr}"}, {}, "ignores lr"),
        ({"lr": "0.05"}, {}, "cannot be attached to"),
        ({"seed": "{sede}"}, {}, "Did you mean 'seed'"),
        ({}, {"space": {"batch_size": [8, 16]}}, "has no {batch_size}"),
        (
            {"form": "step %d loss %.6g of {batch_size}"},
            {"space": {"batch_size": [8, 16]}},
            "ignores batch_size",
        ),
        ({"lr": "{lr}x"}, {}, "could not convert string to float"),
        ({"every": 30}, {}, "too few to judge"),
    ],
)
def test_a_script_that_would_give_a_false_map_is_refused(
    descent, tmp_path, change, config, message
):
    with pytest.raises(ss.StabsearchError) as error:
        sweep(descent(**change), tmp_path, **config)
    assert message in str(error.value)


@pytest.mark.slow
def test_a_guards_raw_values_replace_the_log(tmp_path):
    source = """
import stabsearch as ss
guard = ss.Guard()
for step in range(1, 100):
    print(f"step {step} loss 1.0")
    guard.step(float("nan") if step == 9 else 1 / step)
"""
    result = run_script_trial(
        Command(argv=(sys.executable, "-c", source)), tmp_path, spec_of(), print
    )
    assert (result.outcome, result.steps, result.losses[1]) == (Outcome.NONFINITE, 9, 0.5)


@pytest.mark.slow
def test_a_trainer_that_hides_its_nan_fails_its_trial(tmp_path):
    command = Command(argv=(sys.executable, "-c", TRAINER, "{lr}", "{trial_dir}"))
    result = run_script_trial(command, tmp_path, spec_of(lr=1e-4, steps=20), print)
    assert (result.outcome, result.steps) == (Outcome.NONFINITE, 2)


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (tmp_path / "ranks.py").write_text(RANKS)
    launch = [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        "ranks.py",
    ]
    command = Command(argv=(*launch, "{lr}", "."))
    result = run_script_trial(command, tmp_path, spec_of(), print, Protection(writable=(tmp_path,)))
    assert (result.outcome, result.steps) == (Outcome.NONFINITE, 7)
    ranks = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    alive = [p for p in psutil.process_iter() if p.pid in ranks and p.status() != "zombie"]
    assert (len(ranks), alive) == (2, [])


def test_a_script_that_counts_samples_is_run_for_as_many_steps_as_are_claimed(tmp_path):
    source = """
import sys
for step in range(10**9):
    print(f"Train Epoch: 1 [{step * int(sys.argv[1])}/60000 (0%)]\\tLoss: {1 / (1 + step)}")
"""
    for size in ("{batch_size}", "32"):
        command = Command(argv=(sys.executable, "-c", source, size))
        result = run_script_trial(command, tmp_path, spec_of(steps=200), print)
        assert (result.steps, result.losses[-1]) == (200, 1 / 200)


@pytest.mark.slow
def test_settings_that_the_script_keeps_to_itself_are_not_shown_as_if_known(descent, tmp_path):
    result = sweep(descent(), tmp_path)
    assert {"warmup_steps", "precision", "batch_size"} <= set(result.unswept)
    served = trial_view(read_summary(result.folder), 0)["settings"]
    for text in (result.verbose(), (result.folder / "report.html").read_text(), served):
        assert [word for word in ("fp32", "batch 32", "warmup 0") if word in text] == []


def test_losses_whose_steps_cannot_be_read_are_refused_with_the_fix_and_only_swept_axes(tmp_path):
    source = "print('step 0: loss 3.0')\nfor n in range(1, 99):\n    print(f'<{n}> loss {3 / n}')"
    (tmp_path / "train.py").write_text(source)
    with pytest.raises(ss.StabsearchError, match=r"(?s)\(lr 1e-9\):\nOnly 1 of .*loss_pattern"):
        search(None, tmp_path / "out", command=[sys.executable, str(tmp_path / "train.py"), "{lr}"])
